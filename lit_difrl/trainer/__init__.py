"""All that touches the insides of Lightning or DeepSpeed."""
