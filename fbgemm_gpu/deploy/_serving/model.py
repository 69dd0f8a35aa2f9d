"""What `optimize` and `load` return."""

import json
import os
import time
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch

from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.deploy._serving.runner import NativeModel, Result, Runner
from fbgemm_gpu.deploy._serving.signature import Signature
from fbgemm_gpu.deploy._serving.trees import Tree
from fbgemm_gpu.ops._checks import InputError, require

PYTORCH = "PyTorch"


class Step(NamedTuple):
    """One step of an optimized model."""

    #: Such as "lookup", "linear+relu" or "dots", or the name of an operator of PyTorch's.
    kind: str
    #: The layer's name in the model, if it has weights.
    name: str
    #: Such as "int8", or "PyTorch" for a step that was left there.
    precision: str
    #: The bytes of its weights.
    size: int
    #: Its shapes for one item, and why it has that precision or was left in PyTorch.
    note: str


class Stage(NamedTuple):
    """A plan, or a call into PyTorch, which reads some of a list of values and appends others."""

    function: Callable[..., Any]
    inputs: Sequence[int]
    steps: Sequence[Step]


def _table(rows: list[tuple[str, ...]], numbers: Sequence[int]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    cells = [
        [(str.rjust if i in numbers else str.ljust)(cell, widths[i]) for i, cell in enumerate(row)]
        for row in rows
    ]
    return "\n".join("  ".join(row).rstrip() for row in cells)


def _bytes_text(size: int) -> str:
    return f"{size / 2**20:,.1f} MiB" if size >= 1 << 20 else f"{size / 1024:.1f} KiB" * bool(size)


class Profile(NamedTuple):
    """Where the time of a request goes. Print it."""

    #: Each step, with the seconds that all threads together spend in it.
    steps: list[tuple[Step, float]]
    #: The whole call, from Python and back, when it is not being profiled.
    seconds: float

    def __repr__(self) -> str:
        total = sum(seconds for _, seconds in self.steps) or 1
        rows = [
            (
                step.kind,
                step.name,
                step.precision,
                f"{seconds * 1e6:,.1f}",
                f"{seconds / total:.0%}",
            )
            for step, seconds in self.steps
        ]
        table = _table([("step", "layer", "precision", "µs", "share"), *rows], (3, 4))
        return f"{table}\nThe whole call takes {self.seconds * 1e6:,.1f} µs."


class OptimizedModel:
    """A model that is ready to serve. Call it as the model was called, from any threads.

    Printing it shows its steps.
    """

    #: The scores' distance from the model's own, as a share of their spread. It was measured on
    #: the example, and on mixtures of its items if they were few.
    error: float

    def __init__(
        self,
        signature: Signature,
        stages: Sequence[Stage],
        outputs: Sequence[int],
        result: Tree,
        error: float,
    ) -> None:
        self._signature, self._stages, self._outputs = signature, stages, outputs
        self._result, self.error = result, error

    @property
    def steps(self) -> list[Step]:
        """In the order in which they run."""
        return [step for stage in self._stages for step in stage.steps]

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        values = self._signature.tensors(args, kwargs)
        for function, inputs, _ in self._stages:
            values += function(*[values[number] for number in inputs])
        return self._result.rebuilt([values[number] for number in self._outputs])

    def __reduce__(self) -> NoReturn:
        raise TypeError("an optimized model cannot be pickled or copied: use save() and load()")

    def __repr__(self) -> str:
        steps = self.steps
        rows = [(s.kind, s.name, s.precision, _bytes_text(s.size), s.note) for s in steps]
        left = sum(step.precision == PYTORCH for step in steps)
        return (
            f"{_table([('step', 'layer', 'precision', 'size', ''), *rows], (3,))}\n"
            f"{_bytes_text(sum(step.size for step in steps)) or 'No bytes'} in all. Left in "
            f"PyTorch: {left or 'nothing'}. Error: {self.error:.2g} of the scores' spread."
        )

    def profile(self, /, *args: Any, **kwargs: Any) -> Profile:
        """Times each step on this request, which it repeats for about a fifth of a second."""
        self(*args, **kwargs)
        calls, whole = 0, 0.0
        while whole < 0.1:
            start = time.perf_counter()
            self(*args, **kwargs)
            calls, whole = calls + 1, whole + time.perf_counter() - start
        return Profile(self._step_seconds(calls, args, kwargs), whole / calls)

    def _step_seconds(self, calls: int, args: Any, kwargs: Any) -> list[tuple[Step, float]]:
        seconds = [torch.zeros(len(stage.steps), dtype=torch.float64) for stage in self._stages]
        for _ in range(calls):
            values = self._signature.tensors(args, kwargs)
            for (function, inputs, _), own in zip(self._stages, seconds, strict=True):
                values += function(*[values[number] for number in inputs], seconds=own)
        each = (torch.cat([torch.zeros(0), *seconds]) / calls).tolist()
        return list(zip(self.steps, each, strict=True))

    def apply_delta(self, module: str, delta: bytes) -> None:
        """Applies what a `fbgemm_gpu.nn.DeltaStream` exported, while other threads serve.

        `module` is the path in the model of the module that the stream follows. The first delta
        must be whole, and may have any format. One that is damaged, out of order or of other tables
        raises, and changes nothing.
        """
        prefix = f"{module}." if module else ""
        self._require_native(
            f"{module} cannot take a delta",
            lambda s: f"{s.name}.".startswith(prefix) and s.size > 0,
        )
        models = [own.function.model for own in self._stages if isinstance(own.function, Runner)]
        holders = [model for model in models if model.has_tables_of(module)]
        require(holders, f"the model has no tables of a module named {module!r}")
        require(len(holders) == 1, f"{module} cannot take a delta: several plans read its tables")
        holders[0].apply(module, bytes(memoryview(delta)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes one file, for `load` or for ``fbgemm_cpu::Model``.

        Whatever happens, `path` then holds the old file or the whole new one. A model with a step
        in PyTorch is refused.
        """
        self._require_native("the model cannot be saved", lambda _: True)
        runner = self._stages[0].function if len(self._stages) == 1 else None
        if not isinstance(runner, Runner):
            raise InputError(
                "the model cannot be saved: it is no single plan, as its inputs have batch sizes "
                "of their own, or an output is a constant"
            )
        runner.model.save(path)

    def _require_native(self, refusal: str, matters: Callable[[Step], bool]) -> None:
        left = [
            f"{' in '.join(filter(None, step[:2]))} ({step.note})"
            for step in self.steps
            if step.precision == PYTORCH and matters(step)
        ]
        more = f", and {len(left) - 5} more" * (len(left) > 5)
        require(not left, f"{refusal}, for these steps in PyTorch: {'; '.join(left[:5])}{more}")


published_in("fbgemm_gpu.deploy", OptimizedModel, Profile, Step)


def description_of(model: OptimizedModel) -> str:
    """All that `load` needs beside the plan itself, for a model that is one plan."""
    runner: Any
    ((runner, inputs, steps),) = model._stages
    calls = {"signature": model._signature.as_json(), "inputs": inputs, "outputs": model._outputs}
    plan = {"ports": runner.ports, "results": runner.results, "steps": steps}
    return json.dumps(calls | plan | {"result": model._result.as_json(), "error": model.error})


def load(path: str | os.PathLike[str]) -> OptimizedModel:
    """Opens a file that `OptimizedModel.save` wrote. It runs no code from the file.

    Tables are mapped, so processes share them. Replace a file that is in use as `save` does, by
    renaming another over it, and never write into it. One that is cut short, damaged or from a
    newer release is refused. In a file above 64 MiB, each part of a table is checked when a
    request first reads it.
    """
    os.stat(path)  # raises what Python's own functions would
    native = NativeModel(os.fspath(path))
    stored = json.loads(native.description())
    tree, *others = stored["signature"]
    runner = Runner(native, stored["ports"], [Result(*own) for own in stored["results"]])
    stage = Stage(runner, stored["inputs"], [Step(*own) for own in stored["steps"]])
    signature, result = Signature(Tree.from_json(tree), *others), Tree.from_json(stored["result"])
    return OptimizedModel(signature, [stage], stored["outputs"], result, stored["error"])
