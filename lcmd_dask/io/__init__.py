"""The boundary between users' data and the rest of the package.

Everything that a user gives, as a file or as a Python object, is read here and leaves with a type.

- `formats` is the registry of file formats. Each format has a module of its own.
- `vectors` opens an input as a `Source`: rows of numbers, read a block at a time.
- `columns` reads one value for each item as a `Column`. Ids, labels, cameras, attributes and
  ground truth all go through it.
- `ranked_lists` and `list_tables` read neighbour lists that another search engine has made.
- `writers` writes tables of results.
"""
