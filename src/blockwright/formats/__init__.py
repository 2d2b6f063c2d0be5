"""Reading and writing users' files. Nothing here knows of programs or models.

- Text: `tables.py` reads CSV, TSV, JSON and plain text, over `delimited.py` (cells) and
  `headers.py`. `texts.py` finds the columns of texts and labels in such a table, and `labels.py`
  turns labels into numbers. Start with `texts.py`.
- Data sets with a form of their own: `beir.py` (search), `conll.py` (tagged words) and `squad.py`.
- Pictures: `picture_sets.py` finds them, `pictures.py` decodes one, and `preprocessing.py` makes a
  model's input of it.
- Whole tensors: `tensors.py`, over `mapped.py` (safetensors) and `btf.py`. Their rows wait in
  `spools.py`.
- Streams of records: `records.py`, over `tfrecord.py` and `tf_example.py`.
- Ids and other columns that results keep, in either kind of file: `columns.py`.
- A Hugging Face model's files: `model_files.py`, over `hub_files.py`, and `sentence_setup.py`.
- Settings: `toml.py`, and `options.py` for the values of command-line flags.
"""
