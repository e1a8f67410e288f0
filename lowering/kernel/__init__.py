"""The passes on level 2: fusion, layout, precision, schedule selection, packing and memory."""
