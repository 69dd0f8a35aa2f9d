"""The peer's operators and names that we lack. Every other one must exist here."""

import re

NOT_BUILT_YET: set[str] = set()

# No part of FBGEMM's interface: its generated per-optimizer operators, the per-device halves of
# public operators, and helpers of its own benchmarks.
INTERNAL = re.compile(
    r"(split|dense|ssd)_embedding_\w*codegen_\w+"
    r"|\w+_(cpu|cuda|gpu)_impl|group_index_select_dim0_gpu_backward"
    r"|tbe_estimate_indices_distribution|tbe_generate_indices_from_distribution"
)

# The same for Python names, as `module.name` or `Class.method`.
INTERNAL_NAMES = re.compile(
    # Its benchmarks, and what makes their inputs and reports.
    r"fbgemm_gpu\.(bench|docs|tbe\.bench)\..*|.*\.bench_params_reporter\..*"
    r"|.*\.requests\.(\w+_from_(stats|data_file)|generate_indices_\w+|update_\w+|maybe_to_dtype)"
    # The kernels, shape functions and generated code behind its operators.
    r"|fbgemm_gpu\.(sll\.\w+|triton\.jagged|sparse_ops|enums|\w*codegen\w*)\..*"
    r"|.*\.(get_mx4_\w+|\w*AucJiterator|implements|wrap_weight_to_parameter|measure_fp16_\w+)"
    # Its modules' records, and the stages of their own methods.
    r"|.*\.(PrefetchedInfo|IterData|KVZCHCachedData|AsyncSeriesTimerRecordedContext)"
    r"|\w+\.(prefetch_\d+way|initialize_\w+_and_offsets|reset_embedding_spec_location|should_log"
    r"|writeback_hook|record_function_\w+|to_pinned_cpu\w*|evict|get_embedding_dim_for_kvt"
    r"|get_free_cpu_memory_gb|construct_hash_size_cumsum|calculate_indices_and_weights_offsets"
    r"|linearize_cache_indices|log_inplace_update_stats|required_grad)"
    # Clients of services that only Meta has.
    r"|\w+\.(raw_embedding_stream\w*|enrichment_query_id|fetch_sids_sync)|.*\.res_bitmap_compact"
)
