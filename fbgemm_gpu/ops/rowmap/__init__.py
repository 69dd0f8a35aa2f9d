"""Maps from raw ids to rows. `fbgemm_cpu/rowmap.h` describes them."""
