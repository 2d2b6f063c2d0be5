"""Weight formats: how a weight is quantised, packed, stored in a file, verified and unpacked.

Start with `table.py`, which lists the formats, and `base.py`, which says what each must do.
`blocks.py` has the order of the elements, which all formats share. To add a format, subclass
`WeightFormat` in a new file and add it to the table. If no kernel loads its dtype yet, it also
needs a scalar type in `cpu/common/dtypes.py`, and kernel code.
"""
