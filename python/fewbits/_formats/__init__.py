"""What a quantized tensor consists of, in memory and under a checkpoint's keys."""
