"""The encoders that `model.encoder.name` can stand for."""

from point2vec.nn.any_pose import AnyPoseEncoder
from point2vec.nn.encoder import Encoder, EncoderConfig, TransformerEncoder
from point2vec.utils.registry import Registry

ENCODERS = Registry[Encoder](
    "model.encoder.name", Encoder, {"transformer": TransformerEncoder, "any_pose": AnyPoseEncoder}
)


def build_encoder(config: EncoderConfig, channel_columns: int = 0) -> Encoder:
    """An untrained encoder of the class that `config` names."""
    encoder = ENCODERS[config.name](config)
    if channel_columns:
        encoder.add_channels(channel_columns)
        encoder.channel_columns = channel_columns
    encoder.measure_layout()  # refuses a plug-in's mistakes
    return encoder
