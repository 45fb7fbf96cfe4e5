"""Caption images greedily from the prompt <image>, and show each caption beside the truth.

usage: python examples/caption.py MODEL DATA [HOW_MANY]
"""

import sys
from itertools import islice

from m4 import VLOOMForCausalLM, VLOOMProcessor
from m4.data.document import Document
from m4.data.readers import open_dataset
from m4.data.source import SourceSettings

BATCH = 32


def main(folder: str, data: str, how_many: str | None = None) -> None:
    model, processor = VLOOMForCausalLM.from_pretrained(folder), VLOOMProcessor.from_pretrained(folder)
    records = (record for _, record in open_dataset(SourceSettings(path=data)).records())
    documents = islice((record for record in records if isinstance(record, Document)), how_many and int(how_many))
    right = total = 0
    print(f"  {'truth':<32}caption")
    while group := list(islice(documents, BATCH)):
        images = [[document.images[0].load()] for document in group]
        batch = processor(text=["<image>"] * len(group), images=images, padding=True, return_tensors="pt")
        output = model.generate(**batch, max_new_tokens=20, do_sample=False)
        captions = processor.batch_decode(output[:, batch["input_ids"].shape[1] :], skip_special_tokens=True)
        for document, caption in zip(group, captions, strict=True):
            print(f"{' ' if caption == document.text else 'x'} {document.text:<32}{caption}")
            right, total = right + (caption == document.text), total + 1
    print(f"{right} of {total} exactly right ({right / total:.1%})")


if __name__ == "__main__":
    main(*sys.argv[1:]) if len(sys.argv) in (3, 4) else sys.exit(__doc__)
