"""One decoder in several processes. The first is the driver: it schedules, encodes and samples,
and sends each step to the others, its workers."""
