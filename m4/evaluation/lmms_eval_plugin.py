"""The entry point by which lmms-eval finds our model. Apart from it, so that listing models imports no torch."""

from lmms_eval.models.registry_v2 import ModelManifest

MANIFEST = ModelManifest(model_id="vloom", simple_class_path="m4.evaluation.lmms_eval_model.VLOOM")
