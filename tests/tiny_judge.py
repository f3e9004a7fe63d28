"""Tiny random encoders, and films of a square that slides left or right."""

import numpy as np
import torch
import transformers as tf

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", "slide", "left", "right"]
LABELS = ("failure", "suboptimal", "successful")
SMALL = {"hidden_size": 8, "num_attention_heads": 1, "initializer_range": 0.2}


def save_encoders(folder, seed=0):
    """Returns the options of `train_reward_model` that use them."""
    torch.manual_seed(seed)
    vision = tf.Dinov2Config(**SMALL, num_hidden_layers=2, mlp_ratio=1, image_size=8, patch_size=4)
    tf.Dinov2Model(vision).save_pretrained(folder / "frames")
    (folder / "frames" / "preprocessor_config.json").write_text(
        '{"image_mean": [0.5, 0.4, 0.3], "image_std": [0.2, 0.3, 0.4]}\n'
    )
    text = tf.BertConfig(
        **SMALL, num_hidden_layers=1, intermediate_size=8, vocab_size=8, max_position_embeddings=16
    )
    tf.BertModel(text).save_pretrained(folder / "text")
    vocabulary = {word: index for index, word in enumerate(WORDS)}
    tf.BertTokenizer(vocab=vocabulary).save_pretrained(folder / "text")
    names = {"encoder": str(folder / "frames"), "text_encoder": str(folder / "text")}
    return names | {"image_size": 20, "layers": 1, "frames": 3}


def film(shift, row=8, length=5):
    """The square starts in the middle, and ends `shift` pixels to the right."""
    frames = np.zeros((length, 20, 20, 3), np.uint8)
    for frame, left in zip(frames, np.linspace(8, 8 + shift, length).astype(int), strict=True):
        frame[row : row + 4, left : left + 4] = 255
    return frames


def slides(rows):
    """Each task's trajectories go its own way only, so grades alone never call for the text."""
    return [
        {"task": task, "frames": film(sign * 4 * grade, row), "quality_label": label}
        for task, sign in (("slide left", -1), ("slide right", 1))
        for grade, label in enumerate(LABELS)
        for row in rows
    ]
