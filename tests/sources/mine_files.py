"""Generates MINE posts, and writes them in every layout with that layout's irregularities.

>>> prepare_mine(write_arrays(directory / "download", generate_posts()), directory / "mine")
"""

import json
import pickle
from dataclasses import dataclass

import numpy as np
from sources.mosei_files import write_file, write_table

SPLITS = ["train", "dev", "test"]
MODALITIES = ["text", "image", "video", "audio"]


@dataclass
class Post:
    id: int
    name: str
    split: str
    goal: list[int]
    emotion: int
    features: dict  # by modality: [length, size] or None

    @property
    def labels(self):
        return [*self.goal, 21 + self.emotion]


def generate_posts(posts=40, seed=0):
    """Return shuffled posts. Post 3 has no text, and test post 4 is a duplicate of train post 0."""
    rng = np.random.default_rng(seed)
    content = []
    for index in range(posts):
        goal = sorted(rng.choice(20, index % 4, replace=False).tolist())
        emotion = int(rng.integers(11))
        audio_length = 60 if index == 0 else index % 59 + 1
        shapes = {"text": (1, 768), "image": (1, 768), "video": (1, 512), "audio": (audio_length, 768)}
        is_present = {"text": index != 3, "image": index % 5 < 3, "video": index % 3 == 0, "audio": index % 6 == 0}
        features = {
            name: rng.normal(size=shapes[name]).astype(np.float32) if is_present[name] else None for name in MODALITIES
        }
        split = ["train", "train", "dev", "train", "test"][index % 5]
        post = Post(index, f"public-service_{9000 - index}", split, goal, emotion, features)
        if is_present["text"]:
            features["text"][0, post.labels] += 6  # makes the labels learnable
        content.append(post)
    content[4].features = content[0].features
    return [content[index] for index in rng.permutation(posts)]


def pad_features(post, modality):
    """Return a post's value as the files hold it: zeros if it is absent, and audio padded to length 60."""
    value = np.zeros({"video": (1, 512), "audio": (60, 768)}.get(modality, (1, 768)), np.float32)
    if post.features[modality] is not None:
        value[: len(post.features[modality])] = post.features[modality]
    return value if modality == "audio" else value[0]


def write_annotations(directory, posts):
    for split in SPLITS:
        records = [
            {"id": str(post.id) if post.id % 2 else post.id, "goal": post.goal, "emotion": post.emotion, "type": 1}
            for post in posts
            if post.split == split
        ]
        write_file(directory / f"{split}_new_update.json", json.dumps(records).encode())
    return directory


def write_arrays(directory, posts, container="array"):
    """Write the benchmark's layout. `container` is `array`, `objects`, `dict` (through np.save) or `pickle`."""
    write_annotations(directory, posts)
    for modality in MODALITIES:
        values = [pad_features(post, modality) for post in sorted(posts, key=lambda post: post.id)]
        path = directory / f"{modality}_feats_final.npy"
        if container == "array":
            np.save(path, np.array(values, float if modality == "video" else np.float32))
        elif container == "objects":
            np.save(path, np.fromiter(values, object))
        elif container == "dict":
            np.save(path, dict(enumerate(values)))
        else:
            path.write_bytes(pickle.dumps({np.int64(index): value for index, value in enumerate(values)}))
    return directory


def write_pickles(directory, posts):
    """Write the README's layout: dicts by post name without absent video and audio, and tables with other columns."""
    import torch

    for split in SPLITS:
        rows = [
            [post.name, 'a "post"', ", ".join(map(str, post.goal)), post.emotion]
            for post in posts
            if post.split == split
        ]
        write_table(directory / f"{split}.tsv", [["post", "text", "intents", "feeling"], *rows])
    values = {modality: {} for modality in MODALITIES}
    for post in posts:
        values["text"][post.name] = pad_features(post, "text")
        values["image"][post.name] = pad_features(post, "image")
        if post.features["video"] is not None:
            values["video"][post.name] = post.features["video"]
        if post.features["audio"] is not None:
            values["audio"][post.name] = torch.from_numpy(pad_features(post, "audio"))
    for modality in MODALITIES:
        write_file(directory / f"{modality}_data" / f"{modality}_feats.pkl", pickle.dumps(values[modality]))
    return directory


def write_posts(directory, posts, image_bytes, video_bytes):
    """Write raw posts beside their labels. Only post 0 has an audio file."""
    write_annotations(directory, posts)
    file_names = {"text": ["text.txt"], "image": ["1.png", "2.JPG"], "video": ["clip.mp4"]}
    for post in posts:
        contents = {"text": f"Post {post.id}\nsecond line é\n".encode(), "image": image_bytes, "video": video_bytes}
        for modality, names in file_names.items():
            if post.features[modality] is not None:
                for name in names:
                    write_file(directory / "posts" / post.name / name, contents[modality])
        if post.id == 0:
            write_file(directory / "posts" / post.name / "clip.wav", video_bytes)
    index = [{"id": post.name, "with_text": 1} for post in posts]
    write_file(directory / "posts/data.json", json.dumps(index).encode())
    return directory


def write_id_map(directory, posts):
    return write_table(directory / "ids.csv", [["id", "post"], *([post.id, post.name] for post in posts)])
