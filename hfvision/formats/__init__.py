"""One module or package for each on-disk format. `common` has what they share, and `registry` lists them.

A format's module has three parts, as `kitti.py` shows:

- A function from a `FileTree` to `Contents`, which are the features, the metainfo and a lazy `Record` for each row. Its
  keyword-only parameters become the options. It reads records through `common/report.py`, so that `check` and
  `on_error="skip"` can go on after a bad one. `remark` is for a flaw that many records may have.
- A `sniff`, which tells "auto" how well a folder fits, from its listing and a few kilobytes.
- `DATASETS`, which declares the names with their downloads. Add the module to `_FORMATS` in `registry.py`.

One function in tests/support/formats.py puts the format under the contract test, which also asks for its names and
options in the manual.
"""
