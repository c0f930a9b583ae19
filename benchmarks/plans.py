"""What one call of `suggest` recovers in four pretrained models, and how long it takes.

    python benchmarks/plans.py [distilbert] [whisper] [smollm2] [wav2vec2]

Each plan is saved, read again and applied to a fresh export. Its figures are then taken without
torchgraphviz, on inputs that `suggest` was not given.
"""

import contextlib
import copy
import io
import logging
import math
import sys
import tempfile
import time
from pathlib import Path

import brute_force
import torch
from brute_force import REVIEWS, models
from torch import nn
from torch.export import export
from torchao.quantization.pt2e.quantize_pt2e import convert_pt2e, prepare_pt2e

import torchgraphviz as tgv

# All of these texts are model-written.
MORE_REVIEWS = [
    "A gripping story, beautifully told.",
    "The plot makes no sense at all.",
    "I laughed until my sides hurt.",
    "Flat characters and a limp ending.",
    "An honest and tender portrait.",
    "It drags, and then it stops.",
    "The music alone is worth the ticket.",
    "Cheap, noisy and forgettable.",
    "A small gem that deserves a crowd.",
    "Nobody here seems to be trying.",
    "Sharp writing keeps it fresh.",
    "The twist is both silly and obvious.",
    "Uneven, but its heart is true.",
    "A muddle of half-formed ideas.",
    "She gives the performance of her life.",
    "Even the children were bored.",
    "Bold, strange and wonderful.",
    "The remake adds nothing but length.",
    "It left me grinning for days.",
    "Clumsy in nearly every scene.",
    "A patient film that rewards you.",
    "The dialogue is painful to hear.",
    "Far better than its trailer.",
    "Handsome sets cannot save it.",
    "A joyful ride from the first minute.",
    "I kept checking my watch.",
    "Tense, lean and very smart.",
    "Its charm wears thin quickly.",
    "A fitting end to a great series.",
    "All style and no pulse.",
    "Good company on a rainy evening.",
    "The worst script of the summer.",
]
UNSEEN_REVIEWS = [
    "A rich and generous comedy.",
    "Tedious beyond belief.",
    "The final act is breathtaking.",
    "It mistakes volume for drama.",
    "Gentle, witty and full of life.",
    "A lifeless copy of better films.",
    "I would gladly see it again.",
    "The editing is a mess.",
    "Both leads are irresistible.",
    "Smug, shallow and slow.",
    "A thoughtful look at growing old.",
    "There is not one real surprise.",
    "It soars when it sings.",
    "The villain is a bore.",
    "Modest in scale, huge in feeling.",
    "A good idea, badly handled.",
    "Easily his finest work.",
    "I forgot it on the way home.",
    "The animation is gorgeous.",
    "Crude, cruel and unfunny.",
    "It earns every one of its laughs.",
    "The romance never convinces.",
    "A brave and necessary film.",
    "Two hours of empty spectacle.",
    "Slight, but very sweet.",
    "It collapses under its own weight.",
    "A mystery that keeps you guessing.",
    "The acting is wooden throughout.",
    "Pure pleasure for all ages.",
    "Skip it and read the book.",
    "Haunting in the best way.",
    "A sad waste of talent.",
]
PROSE = """The lighthouse keeper climbed the stairs each evening at six, wound the clockwork and
wrote the weather in a green book. In forty years he missed only two nights. When the lamp was
automated he stayed on in the cottage, and he still looked up at dusk to see that it had come on.
To make a plain loaf, mix flour, water, salt and a little yeast, and leave the dough in a cool
place overnight. In the morning fold it a few times, let it rise again, and bake it in a hot oven
until the crust sounds hollow. A hash table stores each value in a slot that is computed from its
key, so that a lookup takes about the same time however many entries there are. When two keys fall
in one slot, the table must either chain them or look for another. Rivers carry sand and mud from
the hills to the sea, and drop their load where the current slows. Over thousands of years this
builds a delta, whose channels shift after every large flood. The council met on Monday to discuss
the new bridge. Several residents asked who would pay for it, and the chair promised a full report
by the end of March. Dear Anna, thank you for the parcel, which arrived safely last week. The socks
fit well, and the children have already eaten all of the chocolate. We hope to visit in the spring,
if the roads are clear. Bees tell one another where to find flowers by dancing on the comb. The
angle of the dance gives the direction relative to the sun, and its length gives the distance. The
home side scored twice in the first ten minutes, but tired after the break and were lucky to hold
on for a draw. Their coach blamed the heavy pitch and a long season. If a train leaves the station
at noon and travels at sixty miles an hour, it will have covered ninety miles by half past one. A
slower train that left earlier may still arrive first. Before you repot a plant, water it well and
choose a pot that is only a little larger than the old one. Loosen the roots with your fingers, and
keep it out of strong sun for a week. The museum opens at nine and is free on Sundays. Its oldest
object is a flint axe that a farmer found in a field, and its newest is the computer that once ran
the town's traffic lights. Prices rise when more money chases the same goods. A central bank can
slow this by raising interest rates, which makes borrowing dearer and saving more attractive. He
opened the door and listened. The house was silent, except for a tap that dripped somewhere
upstairs, and the smell of smoke was much stronger now. A good map leaves out almost everything. It
keeps the roads, the rivers and the names, and trusts the reader to imagine the rest. The doctor
told her to rest the ankle for two weeks, to keep it raised, and to come back if the swelling did
not go down. She was running again within a month. Glass is made by melting sand with soda and lime.
As it cools it never forms crystals, which is why light can pass straight through it. We left the
camp before sunrise and reached the ridge by ten. From there we could see the whole valley, with the
lake at one end and the first snow at the other. To reset the device, hold the power button for ten
seconds until the light turns blue. Your files will not be deleted, but you will need to enter your
password again. Most languages borrow words from their neighbours. English took many terms for law
and cooking from French, and kept the older words for the animals in the field. The orchestra tuned,
the lights went down, and for a moment nobody in the hall seemed to breathe. Then a single horn
began the theme. Why is the sky blue? Air scatters short waves of light more than long ones, so blue
reaches us from every direction while red mostly travels straight on. The shop on the corner has
sold bicycles since my grandfather was a boy. The owner will mend a puncture while you wait, and
tell you the history of the street as he works. A contract needs an offer, an acceptance and
something of value on each side. It does not always have to be written down, though that makes it
much easier to prove. Owls hunt by ear as much as by eye. Their soft feathers make almost no sound,
so a mouse under the snow has no warning at all. After the storm the village had no power for three
days. People cooked on fires in their gardens, shared what was thawing in their freezers, and
afterwards said that they rather missed it. The students measured the length of the pendulum and
timed twenty swings. They found that the weight made no difference, which surprised most of them."""


def suggested(*arguments, **options):
    """The plan, as it comes back from its file."""
    wall, cpu = time.perf_counter(), time.process_time()
    plan = tgv.suggest(*arguments, **options)
    wall, cpu = time.perf_counter() - wall, time.process_time() - cpu
    print(f"{plan}\n\nsuggest took {wall:.0f} s, and {cpu:.0f} s of CPU", flush=True)
    with tempfile.TemporaryDirectory() as folder:
        plan.save(Path(folder, "plan.json"))
        return tgv.Plan.read(Path(folder, "plan.json"))


@torch.no_grad()
def converted(model, quantizer, batches):
    with contextlib.redirect_stdout(io.StringIO()):
        prepared = prepare_pt2e(export(copy.deepcopy(model), batches[0]).module(False), quantizer)
    for batch in batches:
        prepared(*batch)
    return convert_pt2e(prepared)


@torch.no_grad()
def outputs(model, batches):
    return [model(*batch) for batch in batches]


def distilbert():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack
    from executorch.runtime import Runtime
    from transformers import AutoModelForSequenceClassification, AutoTokenizer

    name = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
    model = AutoModelForSequenceClassification.from_pretrained(name, attn_implementation="eager")
    model = brute_force.Sentiment(model).eval()
    texts = REVIEWS + MORE_REVIEWS + UNSEEN_REVIEWS
    tokens = AutoTokenizer.from_pretrained(name)(texts, padding=True, return_tensors="pt")
    batches = list(zip(tokens.input_ids.split(16), tokens.attention_mask.split(16), strict=True))
    batches = [tuple(each.clone() for each in batch) for batch in batches]
    given, unseen = batches[:3], batches[3:]
    quantizer = xnnpack.XNNPACKQuantizer()
    quantizer.set_global(xnnpack.get_symmetric_quantization_config(is_per_channel=True))

    program = export(model, given[0])
    plan = suggested(program, quantizer, given, target_db=20, lower=models.lower_to_xnnpack)

    expected = outputs(model, unseen)

    def report(label, found):
        agreeing = (torch.cat(found).argmax(1) == torch.cat(expected).argmax(1)).sum()
        sqnr = brute_force.row([], found, expected)["sqnr"]
        print(f"{label}: {agreeing} of {len(UNSEEN_REVIEWS)} agree with float, at {sqnr:.1f} dB")

    report("no changes", outputs(converted(model, tgv.Plan().apply(quantizer), given), unseen))
    fixed = export(converted(model, plan.apply(quantizer), given), given[0])
    report("with the plan", outputs(fixed.module(), unseen))
    linears = fixed.graph.find_nodes(op="call_function", target=torch.ops.aten.linear.default)
    weights = [node.args[1] for node in linears if brute_force.is_op(node.args[1], "dequantize")]
    int8 = sum(weight.args[0].meta["val"].dtype == torch.int8 for weight in weights)
    print(f"{int8} of {len(linears)} linears have int8 weights")
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.pte")
        path.write_bytes(models.lower_to_xnnpack(copy.deepcopy(fixed)).to_executorch().buffer)
        print(tgv.verify(path, fixed, unseen))
        method = Runtime.get().load_program(path).load_method("forward")
        report("on the runtime", [method.execute(batch)[0].clone() for batch in unseen])


def clip(seed):
    """Thirty seconds of a hum that rises and falls like a voice, with noise and a pause."""
    generator = torch.Generator().manual_seed(seed)
    pitch, pace, end, loudness = torch.rand(4, generator=generator).tolist()
    seconds = torch.arange(30 * 16000, dtype=torch.float64) / 16000
    phase = 2 * math.pi * ((100 + 120 * pitch) * seconds + 6 * torch.sin(2 * math.pi * seconds))
    voice = sum(torch.sin(k * phase) / k for k in range(1, 20))
    voice *= torch.sin((6 + 6 * pace) * seconds).abs() * (seconds < 8 + 22 * end)
    noise = torch.randn(len(seconds), generator=generator) / 50
    return ((voice + noise) * (0.03 + 0.2 * loudness)).float().numpy()


def whisper():
    from executorch.backends.qualcomm.qnn_preprocess import QnnBackend
    from executorch.backends.qualcomm.quantizer.quantizer import QnnQuantizer, QuantDtype
    from executorch.backends.qualcomm.serialization.qc_schema import QnnExecuTorchBackendType
    from executorch.backends.qualcomm.utils.utils import capture_program
    from transformers import WhisperFeatureExtractor

    model = models.whisper_encoder()[0]
    # The default observer hardly moves from its first batch, so an unusual one cuts its ranges.
    noise = torch.randn(30 * 16000, generator=torch.Generator().manual_seed(0)) / 10
    clips = [noise.numpy(), *(clip(seed) for seed in (0, 1, 3, 4))]
    features = WhisperFeatureExtractor()(clips, sampling_rate=16000, return_tensors="pt")
    batches = [(each[None].clone(),) for each in features.input_features]
    given, unseen = batches[:3], batches[3:]
    quantizer = QnnQuantizer()
    quantizer.set_default_quant_config(
        QuantDtype.use_16a8w, is_conv_per_channel=True, is_linear_per_channel=True
    )
    expected = outputs(model, unseen)

    def measured(label, quantizer):
        module = converted(model, quantizer, given)
        sqnr = brute_force.row([], outputs(module, unseen), expected)["sqnr"]
        ops = tgv.read(module).ops
        floats = sum(op.role == "compute" and op.precision == "float" for op in ops)
        print(f"{label}: {sqnr:.1f} dB, with {floats} ops in float")
        return module, sqnr

    _, before = measured("no changes", quantizer)
    plan = suggested(export(model, given[0]), quantizer, given, target_db=round(before + 9))
    fixed, after = measured("with the plan", plan.apply(quantizer))
    program = capture_program(fixed, given[0]).exported_program
    htp = QnnExecuTorchBackendType.kHtpBackend
    wrappers = QnnBackend._build_op_wrappers(program, False, [], False, htp)
    print(f"up by {after - before:.1f} dB, and {len(wrappers)} op wrappers build")


@torch.no_grad()
def mixed_by_hand(model, int4, int8, batch):
    """Int8 for `lm_head`, and the tenth of the others whose int4 weights alone cost most KL."""
    from torchao.quantization import FqnToConfig, quantize_

    quantized = copy.deepcopy(model)
    quantize_(quantized, int4)
    layers = {name: each for name, each in model.named_modules() if isinstance(each, nn.Linear)}
    expected, losses = outputs(model, [batch]), {}
    for name, layer in layers.items():
        original = layer.weight
        layer.weight = nn.Parameter(quantized.get_submodule(name).weight.dequantize())
        losses[name] = brute_force.row([], outputs(model, [batch]), expected)["kl"]
        layer.weight = original
    others = sorted(set(layers) - {"model.lm_head"}, key=losses.get, reverse=True)
    chosen = {"model.lm_head", *others[: len(others) // 10]}
    return FqnToConfig({name: int8 if name in chosen else int4 for name in layers})


def smollm2():
    from torchao import quantization as ao
    from transformers import AutoTokenizer

    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = models.smollm2(name)[0]
    tokens = AutoTokenizer.from_pretrained(name)(" ".join(PROSE.split()), return_tensors="pt")
    batches = [(each.clone(),) for each in tokens.input_ids[:, : 7 * 128].split(128, dim=1)]
    given, unseen = batches[:3], batches[3:]
    config = ao.Int8DynamicActivationIntxWeightConfig
    int4, int8 = config(torch.int4, ao.PerGroup(32)), config(torch.int8, ao.PerAxis(0))
    expected = outputs(model, unseen)

    def measured(label, config, **options):
        quantized = copy.deepcopy(model)
        ao.quantize_(quantized, config, **options)
        size = 0
        for weight in quantized.parameters():
            if hasattr(weight, "qdata"):
                bits = 4 if weight.target_dtype == torch.int4 else 8
                size += weight.numel() * bits // 8 + weight.scale.nbytes
            else:
                size += weight.nbytes
        kl = brute_force.row([], outputs(quantized, unseen), expected)["kl"]
        print(f"{label}: KL {kl:.3f}, in {size:,} bytes", flush=True)
        return kl, size

    measured("no changes", int4)
    searched = (torch.cat([tokens for (tokens,) in given[:2]]),)
    mix_kl, size = measured("by hand", mixed_by_hand(model, int4, int8, searched), filter_fn=None)
    plan = suggested(model, int4, given, max_bytes=size, allow=["int8", "group"], metric="kl")
    kl, _ = measured("with the plan", plan.apply(int4), filter_fn=None)
    print(f"its KL is {kl / mix_kl:.2f} times that of the mix")


def wav2vec2():
    from executorch.backends.xnnpack.quantizer import xnnpack_quantizer as xnnpack

    model, clips = models.wav2vec2()[0], (torch.tensor(clip(seed)[:32000]) for seed in range(5))
    batches = [(((each - each.mean()) / each.std())[None],) for each in clips]
    given, unseen = batches[:3], batches[3:]
    config = xnnpack.get_symmetric_quantization_config(is_per_channel=True)
    quantizer = xnnpack.XNNPACKQuantizer().set_global(config)
    plan = suggested(export(model, given[0]), quantizer, given, target_db=18, time_limit=120)
    found = outputs(converted(model, plan.apply(quantizer), given), unseen)
    print(f"with the plan: {brute_force.row([], found, outputs(model, unseen))['sqnr']:.1f} dB")


if __name__ == "__main__":
    logging.disable(logging.WARNING)
    for case in (distilbert, whisper, smollm2, wav2vec2):
        if case.__name__ in sys.argv[1:] or not sys.argv[1:]:
            print(f"\n== {case.__name__}", flush=True)
            case()
