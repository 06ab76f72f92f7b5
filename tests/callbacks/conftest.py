from tests.evaluation.conftest import lab, lab_model  # noqa: F401
