"""`blockwright optimize`: the fastest file within a quality budget. Start with `job.py`.

- `data.py` splits the user's data. `candidates.py` exports each candidate, has `quality.py` and
  `speed.py` measure it, and keeps it in `work_folder.py`, from which a run resumes.
- `rounds.py` makes the pruned candidates, as far as `schedule.py` says. `student.py` narrows and
  trains one, on the `batches.py` that `teacher.py` has answered, as `readout.py` defines an answer.
  A convolutional network's come from `block_rounds.py`.
- `call.py` is `bw.optimize`, and `report.py` and `page.py` show the result.
"""
