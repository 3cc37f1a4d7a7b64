"""Runs `ask --each`: a row for each file that has none yet."""

import json
import os
from collections.abc import Callable, Generator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from inlaid import progress
from inlaid.batch.cluster import connected
from inlaid.batch.lines import Json, Line
from inlaid.batch.results import Count
from inlaid.batch.rows import FILE, PROBLEM, RowClient, columns_of
from inlaid.batch.table import FORMATS, Csv, Table
from inlaid.documents.question import Question
from inlaid.errors import InputError
from inlaid.server.settings import Settings


class Each(NamedTuple):
    files: Sequence[str]
    question: Question
    media: Mapping[str, Any]  # Options for the files that they apply to.
    settings: Settings
    ray_address: str | None = None

    def to_file(self, out: Path) -> tuple[int, Count]:
        """Returns how many files had a row before, and the problems of the others."""
        if out.suffix.lower() not in FORMATS:
            raise InputError(f"{out}: must end in .csv or .jsonl, which chooses the format")
        form, problems = FORMATS[out.suffix.lower()](columns_of(self.question)), Count()
        with closing(Table(out, form, self._identity(), self.files)) as table:
            pending = [number for number, file in enumerate(self.files) if not table.has(file)]
            with closing(self._rows(pending, problems)) as rows:
                for _, cells, printed in rows:
                    table.append(cells, printed)
            if pending:
                table.finish()
        return len(self.files) - len(pending), problems

    def to_stream(self, write: Callable[[str], None]) -> Count:
        """Writes CSV. A row waits for those before it."""
        form, problems = Csv(columns_of(self.question)), Count()
        finished: dict[int, str] = {}
        written = 0
        with closing(self._rows(range(len(self.files)), problems)) as rows:
            for number, cells, printed in rows:
                finished[number] = form.header * (number == 0) + form.row(cells, printed)
                while written in finished:
                    write(finished.pop(written))
                    written += 1
        return problems

    def _identity(self) -> Json:
        """All that the answers depend on, by the names that a user knows it by."""
        question, options = self.question, self.settings.engine_options
        given = {
            "question": question.text,
            "--model": self.settings.models[0],
            "--lora": options.get("lora"),
            "--fields": [asdict(field) for field in question.fields] or None,
        }
        flags: Json = {"system": question.system, "date_order": question.date_order}
        flags |= {**question.sampling, **self.media}
        flags.pop("prediction", None)  # It changes only the speed.
        if question.fields and flags.get("temperature") == 0:  # That is their default.
            del flags["temperature"]
        given |= {f"--{name.replace('_', '-')}": value for name, value in flags.items()}
        return {name: value for name, value in given.items() if _is_set(value)}

    def _rows(self, numbers: Sequence[int], problems: Count) -> Generator[tuple[int, Json, Json]]:
        """The number, the cells and the printed digits of each row, as it finishes."""
        if not numbers:
            return
        client = partial(RowClient, question=self.question, media=self.media)
        paths = {
            n: _for_actors(self.files[n]) if self.ray_address else self.files[n] for n in numbers
        }
        lines = [Line(number, json.dumps(path)) for number, path in paths.items()]
        with ExitStack() as stack:
            if self.ray_address is None:
                outcomes = stack.enter_context(closing(client(self.settings))).answer(lines)
            else:
                threads = self.settings.engine_options.get("threads")
                stack.enter_context(connected(self.ray_address, threads))
                from inlaid.batch.pipeline import answer_on_ray

                outcomes = answer_on_ray(lines, self.settings, client)
            report, total = progress.callback.get(), len(self.files)
            report("Answering", done := total - len(numbers), total)
            for number, outcome in stack.enter_context(closing(outcomes)):
                file = self.files[number]
                said = outcome.get("problems", ["it crashed its actor; is there enough memory?"])
                problem = "; ".join(line.removeprefix(f"{paths[number]}: ") for line in said)
                problems.add(problem and f"{file}: {problem}")
                cells = outcome.get("values", {}) | {FILE: file, PROBLEM: problem or None}
                yield number, cells, outcome.get("printed", {})
                report(f"Answered {(done := done + 1):,} of {total:,}", done, total)


def _is_set(value: object) -> bool:
    """Whether a flag was given. A zero, as in `--seed 0`, was."""
    return value is not False and value not in (None, {}, [])


def _for_actors(file: str) -> str:
    """Make a path absolute, since an actor has another working folder. A URL stays as it is."""
    return os.path.abspath(file) if os.path.exists(file) else file  # noqa: PTH100, PTH110
