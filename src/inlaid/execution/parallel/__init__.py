"""One decoder in several processes. The first leads: it schedules, encodes and samples, and sends
each step to the others, which follow."""
