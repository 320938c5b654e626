"""Registers the model, the processor and the pipeline with transformers' Auto classes."""

from importlib import import_module
from typing import Any

from transformers import AutoConfig, AutoFeatureExtractor, AutoModel, AutoProcessor
from transformers.pipelines import PIPELINE_REGISTRY

from . import __version__, baselines  # noqa: F401  (importing `baselines` registers its fusions and heads)
from .inference.pipeline import TASK, LabelSetPipeline
from .media.values import convert_media_value
from .model.configuration_mms2s import MMS2SConfig
from .model.encoders import ENCODER_CLASSES
from .model.modeling_mms2s import MMS2SModel
from .model.processing_mms2s import MMS2SProcessor
from .utils.files import write_directory_atomically


def _push_model(*args: Any, **kwargs: Any) -> str:
    from .hub.models import push_model

    return push_model(*args, **kwargs)


class _RegisteredTasks(dict):
    """The `custom_pipelines` of a config in a process that has the package.

    `pipeline()` takes its default task from the keys. If the task were also `in` the dict, it would demand
    `trust_remote_code=True` and run the checkpoint's pipeline instead of the registered one.
    """

    def __contains__(self, task: object) -> bool:
        return False


AutoConfig.register(MMS2SConfig.model_type, MMS2SConfig)
AutoModel.register(MMS2SConfig, MMS2SModel)
AutoFeatureExtractor.register(MMS2SConfig, MMS2SProcessor)
AutoProcessor.register(MMS2SConfig, MMS2SProcessor)
PIPELINE_REGISTRY.register_pipeline(TASK, LabelSetPipeline, AutoModel)

# What model/ cannot import, because checkpoints carry it without the rest of the package.
MMS2SConfig.package_version = __version__
MMS2SConfig.custom_pipelines = property(  # type: ignore[attr-defined]
    lambda config: _RegisteredTasks({TASK: {}}), lambda config, saved_tasks: None
)
MMS2SProcessor.convert_media = convert_media_value
MMS2SModel.push_model = _push_model
MMS2SModel.stage_directory = write_directory_atomically
ENCODER_CLASSES["audio"] = lambda: import_module(".media.audio_encoder", __package__).AudioEncoder
ENCODER_CLASSES["image"] = lambda: import_module(".media.vision_encoder", __package__).ImageEncoder
ENCODER_CLASSES["video"] = lambda: import_module(".media.vision_encoder", __package__).VideoEncoder

# These make `save_pretrained` copy the code, for `trust_remote_code=True` where the package is absent.
MMS2SConfig.register_for_auto_class()
MMS2SModel.register_for_auto_class("AutoModel")
MMS2SProcessor.register_for_auto_class("AutoProcessor")
