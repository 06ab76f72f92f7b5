"""The losses that the update must equal.

Nothing is packed, shared or chunked: each state gets its own forward through transformers' own
attention, and each token's loss is worked out alone, from whole logits in fp64.
"""

import math

import torch

from tests.sampling.plain import stock_model


class Plain:
    """A copy of a policy as it is now."""

    def __init__(self, policy):
        self.model = stock_model(policy).eval().requires_grad_()
        self.size, self.shift, self.mask_id = policy.block_size, policy.shift, policy.mask_id

    def scored(self, sample, states):
        """For each scored token: its place in the response, its id, and the logits for it."""
        prompt = len(sample.trajectory.prompt_ids)
        clean = sample.trajectory.prompt_ids + sample.trajectory.token_ids
        for block, masked, scored in zip(states.blocks, states.masked, states.scored, strict=True):
            positions = range(block * self.size, (block + 1) * self.size)
            state = [
                self.mask_id if m else clean[p] for p, m in zip(positions, masked, strict=True)
            ]
            logits = self._logits(clean[: positions[0]] + state, self.size)
            for position, wanted in zip(positions, scored, strict=True):
                if wanted:
                    yield position - prompt, clean[position], logits[position - self.shift]

    def logprobs(self, sample, states, temperature=1.0):
        return [(x / temperature).log_softmax(-1)[i] for _, i, x in self.scored(sample, states)]

    @torch.no_grad()
    def next_token(self, sample, place):
        """As an autoregressive model, the logits for that token of the response."""
        return self._logits(sample.trajectory.prompt_ids + sample.trajectory.token_ids[:place], 1)[
            -1
        ]

    def gradients(self, loss):
        loss.backward()
        return {name: parameter.grad for name, parameter in self.model.named_parameters()}

    def _logits(self, tokens, size):
        block = torch.arange(len(tokens)) // size
        mask = (block[None] <= block[:, None])[None, None]
        logits = self.model(torch.tensor([tokens]), attention_mask=mask, use_cache=False).logits[0]
        return logits.double().index_fill(1, torch.tensor(self.mask_id), -math.inf)


def mean(losses, kind):
    """From a list of token losses for each sequence."""
    losses = [tokens for tokens in losses if tokens]
    if kind == "token":
        return sum(map(sum, losses)) / sum(map(len, losses))
    return sum(sum(tokens) / len(tokens) for tokens in losses) / len(losses)


def _kl(p, q):
    return (p * (p / q).log()).sum()


def divergence(teacher_logits, student_logits, objective):
    shared = min(len(teacher_logits), len(student_logits))
    teacher_logits, student_logits = teacher_logits[:shared], student_logits[:shared]
    real = teacher_logits.isfinite() & student_logits.isfinite()
    p = (teacher_logits[real] / objective.teacher_temperature).softmax(-1)
    q = student_logits[real].softmax(-1)
    forward = _kl(p, q)
    if objective.top_k:
        top = p.topk(objective.top_k).indices
        forward = _kl(p[top], q[top])
        p, q = (torch.cat([x[top], 1 - x[top].sum()[None]]) for x in (p, q))
    if objective.divergence == "jsd":
        alpha = objective.jsd_alpha
        middle = alpha * p + (1 - alpha) * q
        return alpha * _kl(p, middle) + (1 - alpha) * _kl(q, middle)
    return (1 - objective.reverse_weight) * forward + objective.reverse_weight * _kl(q, p)


def distill(student, teacher, examples, objective):
    losses = [
        [
            divergence(teacher.next_token(example.sample, place), logits, objective)
            for place, _, logits in student.scored(example.sample, example.states)
        ]
        for example in examples
    ]
    return mean(losses, objective.mean)


def clipped_loss(logprob, old, anchor, advantage, objective):
    ratio = (logprob - old).clamp(-10, 10).exp()
    clipped = ratio.clamp(1 - objective.clip_low, 1 + objective.clip_high)
    drift = (logprob - anchor).clamp(min=-10)
    penalty = objective.kl_weight * ((-drift).exp() - 1 + drift)
    return -min(ratio * advantage, clipped * advantage) + penalty


def advantage(sample, samples, standardize):
    rewards = torch.tensor([s.grade.reward for s in samples if s.slot == sample.slot]).double()
    spread = rewards.std(correction=0) + 1e-6 if standardize else 1
    return (sample.grade.reward - rewards.mean()) / spread


def policy_gradient(policy, old, anchor, examples, objective, temperature):
    losses, samples = [], [example.sample for example in examples]
    for example in examples:
        now = policy.logprobs(example.sample, example.states, temperature)
        with torch.no_grad():
            fixed = [m.logprobs(example.sample, example.states, temperature) for m in (old, anchor)]
        gain = advantage(example.sample, samples, objective.standardize)
        losses.append([clipped_loss(*at, gain, objective) for at in zip(now, *fixed, strict=True)])
    return mean(losses, objective.mean)


def lower_bound(model, sample, states):
    """Each block's masked log-probabilities, times its response tokens over its masked ones."""
    prompt, found = len(sample.trajectory.prompt_ids), {}
    for place, token, logits in model.scored(sample, states):
        found.setdefault((prompt + place) // model.size, []).append(logits.log_softmax(-1)[token])
    blocks = [(prompt + place) // model.size for place in range(sample.trajectory.length)]
    assert set(found) == set(blocks)
    return sum(blocks.count(block) * sum(terms) / len(terms) for block, terms in found.items())
