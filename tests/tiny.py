"""Small random encoders and jobs, made with no download."""

from dataclasses import replace

import torch
import transformers
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors

from pgmwn_fast.data.catalogue import category_indices, category_names
from pgmwn_fast.data.demo import demo_catalogue, demo_pairs
from pgmwn_fast.data.tokens import tokenize
from pgmwn_fast.methods.categorize import CategorizeJob, Examples
from pgmwn_fast.methods.recipes import choose_recipe
from pgmwn_fast.models.classifier import Classifier
from pgmwn_fast.models.heads import HEADS
from pgmwn_fast.models.loading import wrap_encoder
from pgmwn_fast.training.job import StepOptions
from pgmwn_fast.training.ranks import ALONE

PACKED_FAMILIES = ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet", "modernbert"]
GENERAL_FAMILIES = ["deberta-v2", "albert", "t5", "gpt2"]


def demo_tokenizer():
    """One token per word of the demo catalogue."""
    demo, splitter = demo_catalogue(), pre_tokenizers.Whitespace()
    words = {
        word for text in demo.titles + demo.labels for word, _ in splitter.pre_tokenize_str(text.lower())
    }
    vocabulary = {
        word: index for index, word in enumerate(["[UNK]", "[PAD]", "[CLS]", "[SEP]", *sorted(words)])
    }
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token="[UNK]"))
    tokenizer.normalizer, tokenizer.pre_tokenizer = normalizers.Lowercase(), splitter
    tokenizer.post_processor = processors.TemplateProcessing(
        single="[CLS] $A [SEP]",
        pair="[CLS] $A [SEP] $B:1 [SEP]:1",
        special_tokens=[("[CLS]", 2), ("[SEP]", 3)],
    )
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=tokenizer, unk_token="[UNK]", pad_token="[PAD]"
    )


TOKENIZER = demo_tokenizer()


def tiny_model(family="bert", width=32):
    sizes = {"hidden_size": width, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {
        "distilbert": {"hidden_dim": 2 * width},
        "modernbert": {"intermediate_size": 2 * width, "local_attention": 4},
        "t5": {"d_ff": 2 * width, "d_kv": 8, "num_decoder_layers": 1},
        "deberta-v2": {
            "intermediate_size": 2 * width,
            "relative_attention": True,
            "pos_att_type": ["c2p", "p2c"],
        },
    }.get(family, {"intermediate_size": 2 * width})
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=len(TOKENIZER) + 50,
        pad_token_id=1,
        bos_token_id=2,
        eos_token_id=3,
        initializer_range=0.1,
        **sizes,
    )
    torch.manual_seed(0)
    model = transformers.AutoModel.from_config(config)
    with torch.no_grad():  # gains of one and biases of zero would hide a mix-up
        for parameter in model.parameters():
            if parameter.dim() == 1:
                parameter.add_(0.1 * torch.randn_like(parameter))
    return model


def save_tiny_encoder(folder, family="bert"):
    tiny_model(family).save_pretrained(folder)
    TOKENIZER.save_pretrained(folder)
    return folder


def demo_examples(rows, task="categorize"):
    """The examples and the tokenised category names."""
    demo = demo_catalogue(rows) if task == "categorize" else demo_pairs(rows)
    names = category_names(demo.labels)
    examples = Examples(
        tokenize(TOKENIZER, demo.titles, 64, demo.queries), category_indices(demo.labels, names)
    )
    return examples, tokenize(TOKENIZER, names, 64)


def tiny_job(
    recipe="default",
    family="bert",
    device="cpu",
    dtype=torch.float32,
    precision=None,
    rows=48,
    batch_size=16,
    method="pgmwn-ldam",
    task="categorize",
    micro_batch_size=None,
    ranks=ALONE,
    **changes,
):
    recipe = replace(choose_recipe(recipe, method, task), **changes)
    options = StepOptions(batch_size, micro_batch_size=micro_batch_size)
    examples, names = demo_examples(rows, task)
    encoder = wrap_encoder(tiny_model(family), recipe.pooling)
    model = Classifier(encoder, HEADS[recipe.head](len(names), encoder.width)).to(device, dtype)
    model.precision = precision
    job = CategorizeJob(model, examples, names, recipe, options, ranks=ranks)
    model.train()
    return job


def whole_batches(job, inputs):
    return [batch.parts[0].batch for batch in job.batches(inputs)]
