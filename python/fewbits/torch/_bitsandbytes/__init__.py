"""The classes of bitsandbytes, as a facade over the layers that hold any format."""
