"""The buffers of the fused module, under FBGEMM's names, and the views that users get of them."""

from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.cache_views import Uncached
from fbgemm_gpu._compat.optimizers import Optimizer, OptimizerArgs, optimizer_for, settings_of
from fbgemm_gpu._compat.options.embedding import INT8_EMB_ROW_DIM_OFFSET, EmbeddingLocation
from fbgemm_gpu._compat.options.optimizer import DoesNotHavePrefix
from fbgemm_gpu._compat.options.optimizer_types import EmbOptimType
from fbgemm_gpu._compat.trainable import TrainableTables
from fbgemm_gpu._core.errors import ensure, finite_number, whole_number
from fbgemm_gpu._core.module import StateDict, differs
from fbgemm_gpu._core.tables import buffer_name, zeros
from fbgemm_gpu._storage import unified as _unified
from fbgemm_gpu.ops.tbe._layout import of_fixed_shape
from fbgemm_gpu.ops.tbe._optimizers import ADAGRADW, Rule
from fbgemm_gpu.ops.tbe.reset import pruned_rows

_BUFFERS = ("dev", "host", "uvm")
_NFP8 = (torch.float8_e4m3fn, torch.float8_e4m3fnuz)
_HYPER_PARAMETERS = ("lr", "eps", "beta1", "beta2", "weight_decay", "lower_bound")


class TrainingState(Uncached, TrainableTables):
    """The weights, and each state, lie in one of `<name>_host`, `<name>_dev` and `<name>_uvm`."""

    optimizer: EmbOptimType
    iter: Tensor
    max_counter: Tensor
    learning_rate_tensor: Tensor
    _optimizer: Optimizer
    _location: EmbeddingLocation
    _start_iter: int
    _state_options: Any = None  # of unified memory, for states that are there without their tables

    def _home(self, name: str) -> tuple[EmbeddingLocation, Any]:
        """A flat buffer's location, and its options if that is unified memory."""
        state, options = self._optimizer.states.get(name), self._unified_options
        if state is not None and state.is_rowwise:
            return EmbeddingLocation.DEVICE if options else self._location, None
        options = options if state is None else self._state_options or options
        return EmbeddingLocation.MANAGED if options else self._location, options

    def _allocate(self, dtypes: dict[str, torch.dtype], given: dict[str, Tensor]) -> None:
        """`dtypes` names the weights and the states; `given` may hold memory for any of them."""
        device, is_sparse = self.current_device, self._optimizer.rule is None
        for name in given:
            ensure(
                name in dtypes,
                f"preallocated_host_buffers names {name!r}, which is none of {list(dtypes)}",
            )
        self._flat_names = {name: f"{name}_{buffer_name(self._home(name)[0])}" for name in dtypes}
        self.placeholder_autograd_tensor = nn.Parameter(
            torch.zeros(0, dtype=torch.float32, device=device)
        )
        for name, dtype in dtypes.items():
            *offsets, size = accumulate(self._sizes(name), initial=0)
            location, options = self._home(name)
            setattr(self, f"{name}_physical_offsets", offsets)
            setattr(self, f"{name}_physical_placements", [location] * len(offsets))
            flat = (
                self._preallocated(name, given[name], size, dtype)
                if name in given
                else _unified.unified_zeros(self._sizes(name), dtype, device, options)
            )
            for key in (f"{name}_{buffer}" for buffer in _BUFFERS):
                if key != self._flat_names[name]:
                    self.register_buffer(key, flat.new_empty(0))
                elif is_sparse:
                    self.register_parameter(key, nn.Parameter(flat.view(-1, self.max_D)))
                elif key.endswith("host"):
                    # Autograd never sees it, and the compiler lets a backward pass write to it.
                    self.register_parameter(key, nn.Parameter(flat, requires_grad=False))
                else:
                    self.register_buffer(key, flat)
        self._register_descriptions()
        self.register_buffer("bounds_check_warning", zeros(1, torch.int64, device))
        self.register_buffer("iter", zeros(1, torch.int64, device), self._optimizer.saves_steps)
        is_counted = self._optimizer.rule in (Rule.COUNTER, Rule.COWCLIP)
        self.register_buffer("max_counter", zeros(1, torch.float32, device) + 1, is_counted)
        # Drawing a seed would shift the numbers that the rest of a seeded program gets.
        self._rounding = of_fixed_shape(
            torch.tensor([torch.initial_seed() % 2**63, 0], device="cpu")
        )

    def _preallocated(self, name: str, buffer: Tensor, size: int, dtype: torch.dtype) -> Tensor:
        ensure(
            self._location == EmbeddingLocation.HOST
            and buffer.device == self.current_device
            and (buffer.numel(), buffer.dtype, buffer.is_contiguous()) == (size, dtype, True),
            f"preallocated_host_buffers[{name!r}] must be {size} contiguous {dtype} for HOST "
            f"tables, but is {buffer.numel()} {buffer.dtype} on {buffer.device}",
        )
        return buffer.detach().view(-1)

    def _sizes(self, name: str) -> list[int]:
        if name != "weights":
            return self._tables.sizes(self._optimizer.states[name].is_rowwise)
        return self._tables.sizes(
            False, INT8_EMB_ROW_DIM_OFFSET * (self._weights_type == torch.uint8)
        )

    def _flat(self, name: str) -> Tensor:
        return getattr(self, self._flat_names[name])

    def _own_weights(self) -> Tensor:
        return getattr(self, self._flat_names["weights"])

    def _descriptions(self) -> dict[str, Tensor]:
        by_feature = self._tables.by_feature
        descriptions = {"rows_per_table": torch.tensor(by_feature(self._tables.rows), device="cpu")}
        for name in self._flat_names:
            for field, dtype in (("offsets", torch.int64), ("placements", torch.int32)):
                values = by_feature(getattr(self, f"{name}_physical_{field}"))
                descriptions[f"{name}_{field}"] = torch.tensor(values, dtype=dtype, device="cpu")
        cached = torch.float16 if self._weights_type in _NFP8 else self._weights_type
        return super()._descriptions() | descriptions | self._cache_descriptions(cached)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        for name, key in self._flat_names.items():
            if (options := self._home(name)[1]) and _unified.is_misplaced(flat := self._flat(name)):
                setattr(
                    self, key, _unified.converted(flat, Tensor.detach, self._sizes(name), options)
                )
        # Assigning a state dict replaces only the buffers that it holds.
        for name, start in (("iter", 0), ("max_counter", 1)) if was_meta else ():
            own = getattr(self, name)
            own = torch.full_like(own, start, device="cpu") if own.is_meta else own
            setattr(self, name, own.to(self.current_device))

    def _apply(self, fn: Any, recurse: bool = True) -> Any:
        was_meta = self.iter.is_meta
        exact = {self._flat_names[name] for name in self._optimizer.states} | {"max_counter"}
        kept = {id(getattr(self, name)) for name in exact}

        def convert(tensor: Tensor) -> Tensor:
            # `half()` and its kin convert the weights, but the optimizer's state keeps its type.
            if id(tensor) in kept and (model := fn(tensor.detach()[:0])).dtype != tensor.dtype:
                return tensor.to(model.device)
            return fn(tensor)

        managed = {id(self._flat(name)): name for name in self._flat_names if self._home(name)[1]}

        def move(tensor: Tensor) -> Tensor:
            if (name := managed.get(id(tensor))) is None:
                return convert(tensor)
            model = fn(tensor.detach()[:0])
            is_exact = id(tensor) in kept and model.dtype != tensor.dtype
            own = (lambda part: part.to(model.device)) if is_exact else fn
            return _unified.converted(tensor, own, self._sizes(name), self._home(name)[1])

        super()._apply(move, recurse)
        if was_meta and not self.iter.is_meta:
            self._restart()
        return self

    def _restart(self) -> None:
        """Gives all but the weights, which are the user's to fill, their initial values."""
        self.iter.zero_()
        self.max_counter.fill_(1)
        for name in self._optimizer.states:
            self._flat(name).detach().zero_()

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__() | {"_optimizer_args": self._optimizer_args._asdict()}
        del state["_optimizer"]
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        args = OptimizerArgs(**state["_optimizer_args"])
        optimizer = optimizer_for(state["optimizer"], args)
        super().__setstate__(state | {"_optimizer_args": args, "_optimizer": optimizer})

    def _notes(self) -> dict[str, Any]:
        return {
            "rounding": self._rounding.tolist(),
            "iter": 0 if self.iter.is_meta else int(self.iter),
        }

    def _prepare_to_load(self, stored: StateDict, notes: dict[str, Any]) -> list[str]:
        own = self._descriptions()
        moved = [
            name
            for name in self._flat_names
            if (key := f"{name}_placements") in stored and differs(stored[key], own[key])
        ]
        exempt = ("lxu_cache_weights", "table_wise_cache_miss", *(f"{name}_" for name in moved))
        problems = self._shape_mismatches(stored, *exempt)
        problems = problems or self._mismatches(
            stored, "D_offsets", "hash_size_cumsum", "rows_per_table"
        )
        pieces = {
            name: self._stored_tables(stored, name, problems) for name in moved if not problems
        }
        if problems:
            return problems
        self._adopt_nfp8_flavour([stored.get(f"weights_{buffer}") for buffer in _BUFFERS])
        for name, tables in pieces.items():
            targets = self._flat(name).detach().view(-1).split(self._sizes(name))
            for target, table in zip(targets, tables, strict=True):
                target.copy_(table)
        stored |= {k: getattr(self, k) for k in stored if k.startswith(exempt) and hasattr(self, k)}
        if "rounding" in notes:
            self._rounding.copy_(self._rounding.new_tensor(notes["rounding"]))
            if self.iter.is_meta and notes.get("assign_to_params_buffers"):
                self.iter = torch.empty_like(self.iter, device="cpu")
            self.iter.fill_(notes["iter"])
        return []

    def _stored_tables(self, stored: StateDict, name: str, problems: list[str]) -> list[Tensor]:
        """Finds each table in a checkpoint that kept it in other memory, as a GPU's does."""
        tables = []
        placements, offsets = (
            stored.get(f"{name}_{key}", torch.empty(0)).flatten().tolist()
            for key in ("placements", "offsets")
        )
        places = dict(
            zip(self.feature_table_map, zip(placements, offsets, strict=False), strict=False)
        )
        for table, size in enumerate(self._sizes(name)):
            location, offset = places.get(table, (self._location, -1))
            source = stored.get(key := f"{name}_{buffer_name(location)}", torch.empty(0)).flatten()
            if not 0 <= offset <= len(source) - size:
                problems.append(
                    f"{key} in the checkpoint lacks the {size} elements of table {table}"
                )
            tables.append(source[offset : offset + size])
        return tables

    def _adopt_nfp8_flavour(self, stored: list[Tensor | None]) -> None:
        """Each flavour has values that the other lacks, so the module takes the checkpoint's."""
        weights = self._own_weights()
        for dtype in {tensor.dtype for tensor in stored if tensor is not None and tensor.numel()}:
            if dtype in _NFP8 and weights.dtype in _NFP8:
                for buffer in _BUFFERS:
                    tensor = getattr(self, f"weights_{buffer}")
                    tensor.data = tensor.data.view(dtype)

    @property
    def optimizer_args(self) -> OptimizerArgs:
        """The optimizer's settings. Assign `optimizer_args._replace(...)` to change them."""
        return self._optimizer_args

    @optimizer_args.setter
    def optimizer_args(self, args: OptimizerArgs) -> None:
        settings = settings_of(self._optimizer, args, self._start_iter).as_tensor()
        # In place, so that a compiled backward pass that is still to come sees them too.
        own = vars(self).get("_settings")
        self._settings: Tensor = of_fixed_shape(settings) if own is None else own.copy_(settings)
        self._optimizer_args = args

    def get_learning_rate(self) -> float:
        return self.learning_rate_tensor.item()

    def set_learning_rate(self, lr: float) -> None:
        if self._optimizer.rule is None:
            raise NotImplementedError("optimizer NONE has no learning rate to set")
        self.learning_rate_tensor.fill_(finite_number(lr, "the learning rate"))

    def update_hyper_parameters(self, params_dict: dict[str, float]) -> None:
        """Sets any of lr, eps, beta1, beta2, weight_decay and lower_bound, or on error none."""
        for name in params_dict:
            if name not in _HYPER_PARAMETERS or self._optimizer.rule is None:
                raise NotImplementedError(
                    f"{name} cannot be set under optimizer {self.optimizer.name}; a fused "
                    f"optimizer takes {', '.join(_HYPER_PARAMETERS)}"
                )
        values: dict[str, Any] = {
            name: finite_number(value, name) for name, value in params_dict.items()
        }
        rate = values.pop("lr", self.get_learning_rate())
        self.optimizer_args = self.optimizer_args._replace(**values)
        self.learning_rate_tensor.fill_(rate)

    def set_optimizer_step(self, step: int) -> None:
        """Sets the count of steps taken, so that the next one is ``step + 1``."""
        if self._optimizer.rule is None:
            raise NotImplementedError("optimizer NONE has no step to set")
        self.iter.fill_(whole_number(step, "step", 0))

    def get_states(self, prefix: str) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        """A state's device, host and unified buffers, and each table's placement and offset."""
        if prefix not in self._flat_names:
            raise DoesNotHavePrefix(
                f"the module has {', '.join(self._flat_names)}, but no {prefix}"
            )
        dev, host, uvm = (getattr(self, f"{prefix}_{buffer}") for buffer in _BUFFERS)
        placements = torch.tensor(getattr(self, f"{prefix}_physical_placements"), dtype=torch.int32)
        return dev, host, uvm, placements, torch.tensor(getattr(self, f"{prefix}_physical_offsets"))

    def get_all_states(self) -> list[tuple[Tensor, Tensor, Tensor, Tensor, Tensor]]:
        """`get_states` of the weights and of each state."""
        return [self.get_states(name) for name in self._flat_names]

    def get_optimizer_buffer(self, state: str) -> Tensor:
        """The buffer of that name, such as ``iter`` or ``momentum1_host``."""
        tensor = (self._buffers | self._parameters).get(state)
        if tensor is None:
            raise ValueError(f"the module has no optimizer buffer {state!r}")
        return tensor

    def split_optimizer_states(self) -> list[list[Tensor]]:
        """For each table, a view of each state: [rows] or [rows, dim]. SGD gives an empty list."""
        if self._optimizer.rule is None:
            raise NotImplementedError("optimizer NONE keeps no state")
        states = self._optimizer.states.items()
        views = [self._split(self._flat(name), state.is_rowwise) for name, state in states]
        return [list(table) for table in zip(*views, strict=True)]

    def get_optimizer_state(self) -> list[dict[str, Tensor]]:
        """The same views by name, with ``iter`` where a rule depends on the steps a row missed."""
        rule, states = self._optimizer.rule, self._optimizer.states
        keys = [state.key for state in states.values()]
        shows_steps = (rule == Rule.ROWWISE_ADAGRAD and "prev_iter" in states) or (
            rule == Rule.COUNTER and self.optimizer_args.weight_decay_mode == ADAGRADW
        )
        steps = {"iter": self.iter} if shows_steps else {}
        return [
            dict(zip(keys, views, strict=True)) | steps for views in self.split_optimizer_states()
        ]

    def reset_embedding_weight_momentum(
        self,
        pruned_indices: Tensor,
        pruned_indices_offsets: Tensor,
        logical_table_ids: Tensor,
        buffer_ids: Tensor,
    ) -> None:
        """Zeroes pruned rows and their state, so that they can be given to other ids.

        For each j, the rows of feature ``logical_table_ids[j]`` are segment ``buffer_ids[j]`` of
        `pruned_indices`.
        """
        features = self._tables.by_feature(self._tables.rows)
        pruned = pruned_rows(
            pruned_indices, pruned_indices_offsets, logical_table_ids, buffer_ids, features
        )
        weights = self.split_embedding_weights()
        states = self.split_optimizer_states() or [[] for _ in weights]
        for feature, rows in pruned:
            table = self.feature_table_map[feature]
            for tensor in (weights[table], *states[table]):
                (tensor.view(torch.uint8) if tensor.element_size() == 1 else tensor)[rows] = 0
