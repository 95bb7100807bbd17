"""Tiny vision-language checkpoints with their processors, and pictures to show them."""

import copy
from importlib.util import find_spec

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageDraw
from transformers.image_utils import load_image

from lit_cp.finetune.pretrained import byte_tokenizer
from tests.models.vision import FAMILIES

HAS_TORCHVISION = find_spec("torchvision") is not None
needs_torchvision = pytest.mark.skipif(not HAS_TORCHVISION, reason="the model's processor needs torchvision")
_MARKS = {"image_token": "<img>", "video_token": "<|video|>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
_MARKS |= {"vision_start_token": "<boi>", "vision_end_token": "<eoi>", "boa_token": "<boa>", "eoa_token": "<eoa>"}
_IDS = {"image_token": "<img>", "video_token": "<|video|>", "vision_start_token": "<boi>", "boi_token": "<boi>"}
_IDS |= {"vision_end_token": "<eoi>", "eoi_token": "<eoi>"}


def _template(family):
    """LLaVA's, like the real one, writes no BOS and reads only parts."""
    image, video = "<boi>" if family == "gemma3" else "<img>", "<|video|>"
    if family.startswith("qwen"):
        image, video = f"<boi>{image}<eoi>", f"<boi>{video}<eoi>"
    start, text = ("", "") if family == "llava" else ("<bos>", "{{ m.content }}")
    return (
        start + "{% for m in messages %}{{ m.role[0] }}:{% if m.content is string %}" + text + "{% else %}"
        "{% for part in m.content %}{% if part.type == 'image' %}" + image + "{% elif part.type == 'video' %}" + video
        + "{% else %}{{ part.text }}{% endif %}{% endfor %}{% endif %}<end>{% endfor %}"
        "{% if add_generation_prompt %}a:{% endif %}"
    )  # fmt: skip


def _tokenizer():
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_tokenizer().backend_tokenizer,
        bos_token="<bos>",
        eos_token="<|endoftext|>",
        pad_token="<pad>",
        add_bos_token=True,
        extra_special_tokens=_MARKS,
    )
    tokenizer.add_tokens(["<end>", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    return tokenizer


class _QwenForImages(transformers.Qwen3VLProcessor):
    """The video processor needs torchvision."""

    def __init__(self, image_processor, tokenizer, chat_template):
        super().__init__(image_processor, tokenizer, chat_template=chat_template)


def processor_of(family):
    """Without torchvision only LLaVA's and Gemma 3's load from files, and Qwen's is built for images alone."""
    parts = {"tokenizer": _tokenizer(), "chat_template": _template(family)}
    if family == "llava":
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 12}, crop_size={"height": 12, "width": 12})
        settings = {"patch_size": 4, "num_additional_image_tokens": 1, "vision_feature_select_strategy": "default"}
        return transformers.LlavaProcessor(images, **parts, **settings)
    if family == "gemma3":
        images = transformers.Gemma3ImageProcessorPil(size={"height": 24, "width": 24})
        return transformers.Gemma3Processor(images, **parts, image_seq_length=9)
    if family == "mistral3":
        images = transformers.PixtralImageProcessorPil(size={"longest_edge": 24})
        return transformers.PixtralProcessor(images, **parts, patch_size=4, spatial_merge_size=2, image_token="<img>")
    if family == "gemma4":
        settings = {"patch_size": 4, "pooling_kernel_size": 2, "max_soft_tokens": 70}
        images, videos = transformers.Gemma4ImageProcessorPil(**settings), transformers.Gemma4VideoProcessor(**settings)
        audio = transformers.Gemma4AudioFeatureExtractor()
        return transformers.Gemma4Processor(audio, images, video_processor=videos, **parts)
    settings = {"patch_size": 4, "size": {"shortest_edge": 64, "longest_edge": 4096}}
    images = transformers.Qwen2VLImageProcessorPil(**settings)
    if not HAS_TORCHVISION:
        return _QwenForImages(images, **parts)
    videos = transformers.Qwen3VLVideoProcessor(**settings)
    return transformers.Qwen3VLProcessor(images, video_processor=videos, **parts)


def save(folder, family):
    processor, settings = processor_of(family), copy.deepcopy(FAMILIES[family])
    tokenizer = processor.tokenizer
    for name in settings:
        if token := _IDS.get(name.removesuffix("_id").removesuffix("_index")):
            settings[name] = tokenizer.convert_tokens_to_ids(token)
    settings["text_config"] |= {f"{x}_token_id": getattr(tokenizer, f"{x}_token_id") for x in ("bos", "eos", "pad")}
    settings["text_config"]["vocab_size"] = len(tokenizer)
    if family == "gemma4":
        settings["text_config"]["vocab_size_per_layer_input"] = len(tokenizer)
        settings["vision_config"]["position_embedding_size"] = 32
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **settings)
    model = transformers.AutoModelForImageTextToText.from_config(config).float()
    for parameter in model.parameters():  # so that nothing hides behind a zero
        parameter.data += 0.05 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


def draw(path, colour, seed=0, size=(24, 24)):
    """A disc, somewhere on noise."""
    random = np.random.default_rng(seed)
    image = Image.fromarray(random.integers(90, 160, (size[1], size[0], 3), np.uint8))
    x, y = (side / 2 + random.uniform(-3, 3) for side in size)
    ImageDraw.Draw(image).ellipse([x - 9, y - 9, x + 9, y + 9], fill=colour)
    path.parent.mkdir(exist_ok=True)
    image.save(path)
    return str(path)


def says(role, *parts):
    return {"role": role, "content": [{"type": "text", "text": x} if isinstance(x, str) else x for x in parts]}


def image(path):
    return {"type": "image", "image": path}


def opened(processor, message):
    """With pixels in place of paths. A processor that takes no videos is given their frames as images."""

    def parts(part):
        if part["type"] == "text":
            return [part]
        frames = [load_image(path) for path in (part["video"] if part["type"] == "video" else [part["image"]])]
        if part["type"] == "video" and hasattr(processor, "video_processor"):
            return [{"type": "video", "video": np.stack(frames)}]
        return map(image, frames)

    return message | {"content": [new for part in message["content"] for new in parts(part)]}


def served(processor, chat):
    """The inputs that transformers makes of a chat, with labels from where its prompts end."""

    def inputs(messages, **settings):
        videos = [part for message in messages for part in message["content"] if part["type"] == "video"]
        timing = [{"total_num_frames": 4, "fps": 2, "frames_indices": [0, 1, 2, 3]} for _ in videos]
        settings["processor_kwargs"] = {"do_sample_frames": False, "video_metadata": timing} if videos else {}
        return processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt", **settings)

    chat = [opened(processor, message) for message in chat]
    whole = inputs(chat)
    labels = torch.full_like(whole["input_ids"], -100)
    for turn in range(1, len(chat), 2):
        start = inputs(chat[:turn], add_generation_prompt=True)["input_ids"].shape[1]
        stop = inputs(chat[: turn + 1])["input_ids"].shape[1]
        labels[:, start:stop] = whole["input_ids"][:, start:stop]
    return {**whole, "labels": labels}
