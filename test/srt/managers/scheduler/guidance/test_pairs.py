"""The rules of a guided pair, under a toy scheduler that admits, chunks, retracts and aborts."""

from dataclasses import dataclass, field

from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from sglang_ext.srt.managers.scheduler.guidance.pairs import Pairs, joint_need, most_new_tokens

POOL, CHUNK = 40, 5


@dataclass(eq=False)
class Sequence:
    prompt: int
    new: int
    negative: int | None = None  # the length of a leader's negative prompt
    is_shadow: bool = False
    output: list = field(default_factory=list)
    kv: int = 0
    gone: bool = False

    @property
    def length(self):
        return self.prompt + len(self.output)


class ToyScheduler(RuleBasedStateMachine):
    """It is also the `Gate`. Like SGLang's, it prefills one chunk's worth, or else decodes."""

    @initialize(slots=st.integers(2, 5))
    def start(self, slots):
        self.pairs, self.slots, self.free, self.clock = Pairs(self.release), slots, POOL, 0
        self.queue, self.running, self.everyone, self.chunked = [], [], [], None

    def has_room_for_both(self, leader):
        prompts, left = (
            leader.length + leader.negative + len(leader.output),
            leader.new - len(leader.output),
        )
        return self.slots - len(self.admitted) >= 2 and joint_need(prompts, left, 1) < self.room

    def new_shadow(self, leader):
        return Sequence(leader.negative, leader.new, is_shadow=True, output=leader.output[:])

    def add(self, sequence):
        fits = sequence.prompt + sequence.new < self.room and len(self.admitted) < self.slots
        if fits and self.budget > 0:
            self.room -= sequence.prompt + sequence.new
            self.prefill(sequence)
        return sequence.kv > 0

    def is_prefilled(self, shadow):
        return shadow.kv >= shadow.length

    def is_lost(self, shadow):
        return shadow.gone

    @property
    def admitted(self):
        return [*self.running, *filter(None, [self.chunked])]

    def release(self, sequence):
        self.free, sequence.kv, sequence.gone = self.free + sequence.kv, 0, sequence.is_shadow
        self.running = [other for other in self.running if other is not sequence]
        self.chunked = None if self.chunked is sequence else self.chunked

    def requeue(self, sequence):
        self.release(sequence)
        if not sequence.is_shadow:
            self.pairs.end(sequence)
            self.queue.append(sequence)

    def end(self, sequence):
        self.release(sequence)
        self.pairs.end(sequence)
        sequence.gone = True

    def prefill(self, sequence):
        taken = min(self.budget, sequence.length - sequence.kv)
        self.budget, self.free, sequence.kv = (
            self.budget - taken,
            self.free - taken,
            sequence.kv + taken,
        )
        self.chunked = sequence if sequence.kv < sequence.length else None
        if self.chunked is None:
            self.running.append(sequence)
            self.sampling.append(sequence)

    def sample(self, sequence):
        self.clock += 1
        if sequence.negative is not None:
            shadow = self.pairs.shadows[sequence]  # a guided request never samples unguided
            assert shadow.output == sequence.output and (shadow.gone or shadow.kv == shadow.length)
            shadow.output.append(self.clock)
        sequence.output.append(self.clock)
        if len(sequence.output) == sequence.new:
            self.end(sequence)

    def settle(self):
        for leader in self.pairs.split(set(self.running)):
            self.requeue(leader) if leader.kv else self.pairs.end(leader)

    @rule(
        prompt=st.integers(1, 14), new=st.integers(1, 12), negative=st.none() | st.integers(1, 14)
    )
    def arrive(self, prompt, new, negative):
        if negative is not None:
            new = min(new, most_new_tokens(prompt + negative, POOL, 1))
        self.queue.append(Sequence(prompt, new, negative))
        self.everyone.append(self.queue[-1])

    @rule(may_prefill=st.booleans())
    def step(self, may_prefill):
        self.budget, self.sampling = CHUNK if may_prefill else 0, []
        # It reserves nothing for running requests' outputs, so that the pool does run out.
        self.room = self.free - (self.chunked.length - self.chunked.kv if self.chunked else 0)
        if self.chunked and self.budget and self.room >= 0:
            self.prefill(self.chunked)
        for sequence in sorted(self.queue, key=lambda queued: queued not in self.pairs.waiting):
            self.add(sequence) if sequence.negative is None else self.pairs.admit(sequence, self)
            if not sequence.kv:
                break
            self.queue.remove(sequence)
        if self.budget in (0, CHUNK) and not (may_prefill and self.budget == 0):
            self.settle()
            while len(self.running) > self.free:
                self.requeue(self.pairs.together(self.running)[-1])
                self.settle()
            self.sampling = self.running[:]
            for sequence in self.sampling:
                self.free, sequence.kv = self.free - 1, sequence.kv + 1
        for sequence in self.sampling:
            if not sequence.is_shadow:
                self.sample(sequence)

    @precondition(lambda self: self.admitted)
    @rule(data=st.data())
    def preempt(self, data):
        self.requeue(data.draw(st.sampled_from(self.admitted)))

    @precondition(lambda self: any(not request.gone for request in self.everyone))
    @rule(data=st.data())
    def abort(self, data):
        request = data.draw(st.sampled_from([r for r in self.everyone if not r.gone]))
        self.queue = [queued for queued in self.queue if queued is not request]
        self.end(request)

    @invariant()
    def slots_are_accounted_for(self):
        assert self.free >= 0 and self.free + sum(s.kv for s in self.admitted) == POOL
        assert len(self.admitted) <= self.slots
        assert all(s in self.pairs.shadows.values() for s in self.admitted if s.is_shadow)

    def teardown(self):
        for _ in range(100 * len(getattr(self, "everyone", ()))):
            self.step(may_prefill=True)
        if hasattr(self, "everyone"):
            assert all(request.gone for request in self.everyone)
            assert (self.free, self.pairs.shadows, self.pairs.waiting) == (POOL, {}, set())


TestPairs = ToyScheduler.TestCase
TestPairs.settings = settings(max_examples=150, stateful_step_count=60)
