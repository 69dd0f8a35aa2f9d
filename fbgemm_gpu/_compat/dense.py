"""Tables whose gradient is an ordinary dense tensor, for any PyTorch optimizer."""

import uuid
from functools import partial
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn

from fbgemm_gpu._compat.lookups import TrainableTables
from fbgemm_gpu._compat.options import BoundsCheckMode, PoolingMode
from fbgemm_gpu._compat.options.formats import SparseType
from fbgemm_gpu._compat.placement import check_fields, device_of, float_type
from fbgemm_gpu._core.errors import member_of
from fbgemm_gpu._core.module import StateDict
from fbgemm_gpu._core.rows import Held, InPlace
from fbgemm_gpu._core.saved import is_being_saved
from fbgemm_gpu._core.step import Step, dense_gradient
from fbgemm_gpu._core.tables import Tables, zeros
from fbgemm_gpu._pickling import published_in
from fbgemm_gpu.ops.tbe.blocks import flat_sizes

torch.fx.wrap("flat_sizes")


class DenseTableBatchedEmbeddingBagsCodegen(TrainableTables):
    """Many embedding tables in one parameter, `weights`, which starts from a normal distribution.

    Args:
        embedding_specs: each table's (rows, dimension).
        feature_table_map: each feature's table; by default one feature for each.
        weights_precision: FP32, FP16 or BF16, as is `output_dtype`.
        use_cpu: whether to stay on the CPU even if there is a GPU.
    """

    def __init__(
        self,
        embedding_specs: list[tuple[int, int]],
        feature_table_map: list[int] | None = None,
        weights_precision: SparseType = SparseType.FP32,
        pooling_mode: PoolingMode = PoolingMode.SUM,
        use_cpu: bool = False,
        output_dtype: SparseType = SparseType.FP32,
        use_mtia: bool = False,
    ) -> None:
        if use_mtia:
            raise NotImplementedError("use_mtia is not available: there is no MTIA back end")
        check_fields(embedding_specs, "rows", "dimension")
        pooling_mode = member_of(PoolingMode, pooling_mode, "pooling_mode")
        precision = float_type(weights_precision, "weights_precision")
        tables = Tables.checked(embedding_specs, feature_table_map, pooling_mode)
        self.use_cpu = use_cpu or not torch.cuda.is_available()
        device = device_of(None, self.use_cpu)
        if torch.get_default_device().type == "meta":
            device = torch.device("meta")
        super().__init__(
            tables, pooling_mode, precision, output_dtype, BoundsCheckMode.NONE, device
        )
        self.embedding_specs, self.uuid = embedding_specs, str(uuid.uuid4())
        self.use_mtia = False
        self.weights_physical_offsets = list(accumulate(tables.sizes(is_rowwise=False), initial=0))
        size = self.weights_physical_offsets[-1]
        self.weights = nn.Parameter(zeros(size, precision.as_dtype(), device).normal_())
        self._register_descriptions()
        self.register_buffer(
            "bounds_check_warning", zeros(1, torch.int64, device), persistent=False
        )
        self._gradient_layout = tables.layout(torch.float32)
        self._restore_derived(was_meta=False)

    def _restore_derived(self, was_meta: bool) -> None:
        super()._restore_derived(was_meta)
        tensors = Held(self, trigger="weights", warning="bounds_check_warning")
        source = InPlace(Held(self, weights="weights"), self._layout)
        sums = partial(dense_gradient, self._gradient_layout)
        self._step = Step(*self._modes(), tensors, source, sums)

    def _own_weights(self) -> Tensor:
        return self.weights

    def _descriptions(self) -> dict[str, Tensor]:
        offsets = self._tables.by_feature(self.weights_physical_offsets)
        return super()._descriptions() | {"weights_offsets": torch.tensor(offsets, device="cpu")}

    def _prepare_to_load(self, stored: StateDict, notes: dict[str, Any]) -> list[str]:
        return self._shape_mismatches(stored) or self._mismatches(stored, *self._descriptions())

    def forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None = None,
        feature_requires_grad: Tensor | None = None,
        batch_size_per_feature_per_rank: list[list[int]] | None = None,
    ) -> Tensor:
        """As the fused module's `forward`. A bad index or offset raises."""
        wanted, sizes = feature_requires_grad, batch_size_per_feature_per_rank
        if torch.jit.is_scripting():
            return self._saved_forward(indices, offsets, per_sample_weights, wanted, sizes)
        else:
            if is_being_saved(indices):
                return self._saved_forward(indices, offsets, per_sample_weights, wanted, sizes)
            return self._step(indices, offsets, per_sample_weights, wanted, sizes)

    def _saved_forward(
        self,
        indices: Tensor,
        offsets: Tensor,
        per_sample_weights: Tensor | None,
        wanted: Tensor | None,
        sizes: list[list[int]] | None,
    ) -> Tensor:
        return torch.ops.fbgemm._tbe_differentiable_lookup(
            self.weights,
            self._layout,
            self._feature_dims,
            int(self.pooling_mode),
            self.bounds_check_mode_int,
            self.bounds_check_warning,
            self.output_dtype,
            indices,
            offsets,
            per_sample_weights,
            wanted,
            flat_sizes(sizes, len(self._feature_dims)),
            self._gradient_layout,
        )


published_in("fbgemm_gpu.tbe.dense", DenseTableBatchedEmbeddingBagsCodegen)
