"""`vloom`, printing the largest share of the language model that ZeRO-3 had gathered at any time in a step."""

from m4.cli.app import main
from m4.training.trainer import Trainer

shares = []


def watched(trainer, *arguments, train=Trainer.train):
    weights = list(trainer.model.language_model.parameters())

    def note(*_):
        shares.append(sum(weight.numel() for weight in weights) / sum(weight.ds_numel for weight in weights))

    for module in trainer.model.modules():
        module.register_forward_pre_hook(note)
    return train(trainer, *arguments)


if __name__ == "__main__":
    Trainer.train = watched
    try:
        main()
    finally:
        print("most gathered:", max(shares))
