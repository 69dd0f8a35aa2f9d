"""One lookup in quantized tables."""

from fbgemm_gpu.bench._tables import HISTORY, UNIFORM, dlrm, infer

WORKLOADS = {
    "dlrm_int8": lambda: infer(dlrm(128, 512), "INT8"),
    "dlrm_int8_small": lambda: infer(dlrm(128, 32), "INT8", count=64),
    "dlrm_int4": lambda: infer(dlrm(128, 512), "INT4"),
    "dlrm_fp16": lambda: infer(dlrm(128, 512), "FP16"),
    "uniform_int8": lambda: infer(UNIFORM, "INT8"),
    "one_request_int4": lambda: infer(dlrm(64, 1), "INT4"),
    "sequence_int8": lambda: infer(HISTORY, "INT8", "NONE"),
}
