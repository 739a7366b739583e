"""The companion on a PC: training, evaluation and light fields."""
