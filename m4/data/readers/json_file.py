"""One JSON document: a list of records (LLaVA), COCO captions, Karpathy's splits or VQAv2."""

import json
from collections import defaultdict
from pathlib import PurePosixPath
from typing import Any

from m4.data.document import BadRecord
from m4.data.places import Place, expand
from m4.data.readers.lines import utf8_content
from m4.data.readers.table import Options, Record, Table, UnreadableFile
from m4.errors import UsageError


class JsonTable(Table):
    def __init__(self, place: Place, options: Options) -> None:
        self.place, self.options = place, options
        whole = _load(place, options)
        self.layout, self.list_name = "", "record"
        try:
            self.records = self._records(whole)
        except (KeyError, TypeError, AttributeError) as error:
            raise UnreadableFile(f"{place} looks like {self.layout} but is not: {error!r}.") from error

    def __len__(self) -> int:
        return len(self.records)

    def origin(self, index: int) -> str:
        return f"{self.place}: {self.list_name} {index + 1}"

    def record(self, index: int) -> Record:
        record = self.records[index]
        if not isinstance(record, dict):
            raise BadRecord(f"It is a JSON {type(record).__name__}, not an object.")
        return record

    def _records(self, whole: Any) -> list[Any]:
        if isinstance(whole, list):
            return whole
        if isinstance(whole, dict) and "images" in whole and "annotations" in whole:
            self.layout, self.list_name = "coco", "annotation"
            names = {image["id"]: image["file_name"] for image in whole["images"]}
            return [{"image": names.get(a.get("image_id")), "text": a.get("caption")} for a in whole["annotations"]]
        if isinstance(whole, dict) and "annotations" in whole and "data_subtype" in whole:
            self.layout, self.list_name = "vqav2", "annotation"
            return self._vqa(whole)
        if isinstance(whole, dict) and "sentences" in str((whole.get("images") or [""])[0]):
            self.layout, self.list_name = "karpathy", "sentence"
            return self._karpathy(whole["images"])
        if isinstance(whole, dict) and "questions" in whole:
            raise UsageError(f"{self.place} holds only questions. Name the annotations file that lies beside it.")
        lists = [value for value in whole.values() if isinstance(value, list)] if isinstance(whole, dict) else []
        return lists[0] if len(whole) == len(lists) == 1 else [whole]

    def _karpathy(self, images: list[Record]) -> list[Record]:
        by_split: dict[Any, list[Record]] = defaultdict(list)
        for image in images:
            path = PurePosixPath(image.get("filepath", ""), image["filename"]).as_posix()
            by_split[image.get("split")] += [{"image": path, "text": s.get("raw")} for s in image["sentences"]]
        return [record for split in self.options.choose_splits(self.place, by_split) for record in by_split[split]]

    def _vqa(self, whole: Record) -> list[Record]:
        split = whole["data_subtype"]
        beside = expand(str(self.place.parent / f"*{split}*questions.json"))
        if len(beside) != 1:
            raise UsageError(f"{self.place} needs exactly one *{split}*questions.json beside it.")
        questions = {q["question_id"]: q["question"] for q in _load(beside[0], self.options)["questions"]}
        return [
            {
                "image": f"COCO_{split}_{annotation['image_id']:012}.jpg",
                "question": questions.get(annotation["question_id"]),
                "answers": [answer["answer"] for answer in annotation["answers"]],
            }
            for annotation in whole["annotations"]
        ]


def _load(place: Place, options: Options) -> Any:
    try:
        return json.loads(utf8_content(place, options).read())
    except (ValueError, RecursionError) as error:
        raise UnreadableFile(f"{place} is not valid JSON: {error}") from error
