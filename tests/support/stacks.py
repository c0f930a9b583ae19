"""The tests that `make stacks` cannot run, because of what that version of a library lacks.

Each is a strict expected failure, so that we learn when it passes. The versions that CI installs
have none.
"""

import re
import sys
import traceback
from importlib.metadata import distributions

from torchgraphviz import TorchGraphvizError

_INSTALLED = [each.version for each in distributions(name="executorch")]
EXECUTORCH = tuple(map(int, _INSTALLED[0].split(".")[:2])) if _INSTALLED else ()

_WRAPPER = "torchgraphviz.jobs.suggest.quantizer"
_WEIGHT_ONLY = {
    "lowering refuses a weight-only layer": r"twin_passes\[weight_only|only_one_side_has"
}
# For each version of ExecuTorch: what stands in the way, and a pattern for the ids of the tests.
OBSTACLES = {
    (1, 0): {
        "torchao 0.14 cannot rewrite patterns under torch 2.9.1": (
            "pt2e_qat_|pt2e_reference_|dropout_that_was_left_on|batch_norm_that_survives|"
            "stale_shapes_are_repaired|eps_was_reset|in_float_during_training|"
            "batch_norm_of_training_is_part|converting_a_trained_batch_norm"
        ),
        "Arm's serializer is not on PyPI": (
            r"test_arm|\[arm\]|_tosa|\[tosa\]|test_cortex_m|tables_name_arguments|own_reasons\[arm"
            "|float_bias_that_arm_refuses"
        ),
        "torch 2.9 cannot save edge ops, and exir.save cannot save a view": (
            r"equals_live_program\[(qnn_.*annotated|edge_manager)|cadence_live_and_saved|"
            r"exir_save\[executorch_manager"
        ),
        "the library raises before we are called": (
            r"_seen_by_pass|>-has no data|test_vulkan$|four_bit_weights\[True|an_etrecord_gives|"
            r"decomposition\[gru|torchs_own_spellings|shared_with_a_float_one|"
            r"from_the_reference\[int8 dynamic|the_pass_sees_real|a_failure_in_the_pass|"
            r"own_reasons\[refusing|nan_scale_is_the_cause|portable_addmms|"
            r"qualcomms_quantizer\[llama|broke_fails\[a norm folded|"
            r"builder_compiles\[(transposed_)?convolution"
        ),
        "the class, option or file that the test needs came later": (
            "a_reduced_range|static_activation_of_torchao|an_mx_weight|static_cache_of_executorchs|"
            "unknown_qnn_tensor_version|documented_pass|portable/functions|flatc_finds|"
            "layer_that_matters|takes_no_more_than|written_plan_for_quantize|every_hook_is_there|"
            "runtime_is_compared_from_the_command_line|passes_with_no_alarm|"
            "etrecord_is_read_and|another_rope_fails|with_cortex_m_ops|weight_that_is_a_slice|"
            "only_what_xnnpack_runs|one_layer_at_a_time|an_entry_of_quantize"
        ),
        "lowering breaks a slice between two scales": r"last_one_counts\[sliced-.*xnnpack",
        "its runtime crashes on the file": r"any_weight_fails\[xnnpack_layouts",
        "its runtime has no tracer": (
            "deep_noisy_model|piles_up_inside|agreement_with_ties|equal_the_inspectors|"
            "a_run_here_shows|a_dump_of_another_file|a_dump_finds_its|is_run_measured_and_checked|"
            "a_dump_in_place_of|profile_ranks_the_ops|program_names_its_times|"
            "every_result_has_html"
        ),
        "our tables are held against a later version's, which has more": (
            r"field_table_is_executorchs\[(qnn|tosa)|vocabulary_is_torchs|argument_names_are_torchs"
        ),
        "Qualcomm's least scale is so large that the fault does not arise": (
            r"snapshot\[bias-overflow-(positive|negative)|transposed_3d_convolution|"
            r"16_to_8_bits|cut_the_range_is_named|bias_that_wrapped|the_lowest_int32"
        ),
        "the library builds another graph than the test spells out": (
            r"afresh.*\[(ao_float8|ao_int8_dynamic|ao_int8_weight_only_ep|executorch_xnnpack|"
            r"multi_method|pt2e_x86|qnn_(16a4w|block|multi|requantize)|scan|"
            r"xnnpack_manager|float_ep)|never_ran_is_called|replaced_keeps_its_path\[True|"
            r"values\[(pt2e_x86|ao_int8_dynamic_vnni|qnn_8a8w_ep|qnn_multi)|"
            "whatever_is_dumped|"
            "test_samsung|leaving_a_delegate|lists_its_fallbacks|what_holds_a_program|"
            r"in_a_loop_body_can|float16_floor_of_torchao|own_reasons\[xnnpack|"
            r"followed_to_the_end\[qnn|stage_that_brought_it|"
            r"called_lost.*\[into_a_part_that_is_read_alone-qnn|builder_compiles\[linear"
        ),
        "torch 2.9 saves no name for an op with several results": (
            r"test_invariants\[\(0,|several_models_are_methods|layout_of_torch_2_8"
        ),
        "an archive of torch 2.9 gives some activations no plan entry": r"test_invariants\[\(3,",
        "torchao 0.14 does not say which op a quantize came from": "no_source_lines_to_go_by",
        "torchao 0.14 freezes a state that is written in part, so no write is left to call lost": (
            r"called_lost.*\[into_state"
        ),
        "importing torch 2.9 makes a temporary folder of its own": "a_signal_ends_the_runtime",
        "transformers' exporters need torch 2.11": "what_transformers_exports|stage_of_generation",
        **_WEIGHT_ONLY,
    },
    (1, 6): {
        "its runtime no longer has the fault": "fed_as_it_lies_in_memory|half_precision_layer_norm",
        **_WEIGHT_ONLY,
    },
}


_ON_PYTHON_3_10 = {"Python 3.10 keeps our wrapper in the traceback": "script_that_raises_midway"}


def obstacle(test_id):
    known = OBSTACLES.get(EXECUTORCH, {}) | (_ON_PYTHON_3_10 if sys.version_info < (3, 11) else {})
    return next((reason for reason, pattern in known.items() if re.search(pattern, test_id)), None)


def is_no_crash_of_ours(error):
    """A library may raise, and we may refuse in words. Nothing else may come out of our code."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__))
    # Our quantizer only passes its calls on to the library's.
    modules = {frame.f_globals.get("__name__", "") for frame in frames} - {_WRAPPER}
    is_ours = any(module.partition(".")[0] == "torchgraphviz" for module in modules)
    return isinstance(error, TorchGraphvizError | FileNotFoundError | SystemExit) or not is_ours


def not_checked(verification):
    """Without the note that ExecuTorch 1.0 has no tracer, which each of its runs has."""
    notes = verification.not_checked
    return tuple(note for note in notes if EXECUTORCH > (1, 0) or "no trace" not in note)
