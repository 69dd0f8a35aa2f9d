"""Constructor options that cover every optimizer and every mode of weight decay."""

from fbgemm_gpu.split_table_batched_embeddings_ops_training import (
    CounterBasedRegularizationDefinition,
    CounterWeightDecayMode,
    CowClipDefinition,
    EmainplaceModeDefinition,
    EnsembleModeDefinition,
    GlobalWeightDecayDefinition,
    LearningRateMode,
    OptimType,
    StepMode,
    TailIdThreshold,
    UserEnabledConfigDefinition,
    WeightDecayMode,
)


def using(name, **options):
    return {"optimizer": OptimType[name], "learning_rate": 0.125, **options}


def adam(name, **options):
    return using(name, eps=0.01, weight_decay=0.05, beta1=0.8, beta2=0.9, **options)


def rowwise(mode="NONE", name="EXACT_ROWWISE_ADAGRAD", **options):
    if mode != "NONE":
        options = {"weight_decay_mode": WeightDecayMode[mode], "weight_decay": 0.25, **options}
    return using(name, eps=0.01, **options)


def counter(decay, halflife, rate="EQUAL", threshold=(0, False), start=-1):
    definition = CounterBasedRegularizationDefinition(
        CounterWeightDecayMode[decay],
        halflife,
        adjustment_iter=start,
        adjustment_ub=0.7,
        learning_rate_mode=LearningRateMode[rate],
        tail_id_threshold=TailIdThreshold(*threshold),
        max_counter_update_freq=3,
    )
    return rowwise(
        "COUNTER", counter_based_regularization=definition, weight_decay=0.25 * (decay != "NONE")
    )


def cowclip(decay, halflife):
    definition = CowClipDefinition(CounterWeightDecayMode[decay], halflife, 0.3, 0.2)
    return rowwise("COWCLIP", cowclip_regularization=definition)


def ensemble(mode):
    definition = EnsembleModeDefinition(2, 4, 2, 0.7, StepMode[mode])
    return rowwise(name="ENSEMBLE_ROWWISE_ADAGRAD", ensemble_mode=definition)


CONFIGURATIONS = {
    "sgd": using("EXACT_SGD"),
    "sgd_clipped": using("EXACT_SGD", gradient_clipping=True, max_gradient=0.3),
    "adagrad": using("EXACT_ADAGRAD", eps=0.01),
    "rowwise": rowwise(),
    "rowwise_l2": rowwise("L2"),
    "rowwise_decouple_max_norm": rowwise("DECOUPLE", max_norm=0.9),
    "global_decay": rowwise(
        "DECOUPLE_GLOBAL", global_weight_decay=GlobalWeightDecayDefinition(3, 0.92)
    ),
    "counter_l2_increase": counter("L2", 2, "TAIL_ID_LR_INCREASE", (0.5, False)),
    "counter_decouple_decrease": counter("DECOUPLE", -1, "TAIL_ID_LR_DECREASE", (0.45, True), 2),
    "counter_sgd": counter("NONE", 0, "COUNTER_SGD"),
    "counter_adagradw": counter("ADAGRADW", -1, start=3),
    "counter_adagradw_capped": counter("ADAGRADW", -2),
    "counter_adagradw_halflife": counter("ADAGRADW", 4, "TAIL_ID_LR_DECREASE"),
    "cowclip_l2": cowclip("L2", 3),
    "cowclip_decouple": cowclip("DECOUPLE", -1),
    "adam": adam("ADAM"),
    "adam_own_steps": adam("ADAM", extra_optimizer_config=UserEnabledConfigDefinition(True)),
    "partial_adam": adam("PARTIAL_ROWWISE_ADAM"),
    "lamb": adam("LAMB"),
    "partial_lamb": adam("PARTIAL_ROWWISE_LAMB"),
    "lars": using("LARS_SGD", weight_decay=0.05, eta=0.5, momentum=0.7),
    "adagrad_started": using("EXACT_ADAGRAD", eps=0.01, initial_accumulator_value=0.5),
    "rowwise_started": rowwise(initial_accumulator_value=0.5),
    "momentum": using("SGD_MOMENTUM", weight_decay=0.05, momentum=0.7),
    "nesterov": using("SGD_MOMENTUM", momentum=0.7, nesterov=True),
    "rmsprop": using("RMSPROP", eps=0.01, weight_decay=0.05, ema_beta=0.8),
    "rmsprop_ar": using(
        "ROWWISE_RMSPROP_AR", eps=0.01, ema_beta=0.8, ar_alpha=1.5, min_shrinkage=0.5
    ),
    "ftrl": using("FTRL", ftrl_beta=0.5, ftrl_l1_reg=0.3, ftrl_l2_reg=0.2),
    "ftrl_power": using("FTRL", ftrl_learning_rate_power=-0.3, initial_accumulator_value=0.1),
    "ensemble": ensemble("USE_ITER"),
    "ensemble_restarting": ensemble("NONE"),
    "ema_in_place": rowwise(
        "L2", "EMAINPLACE_ROWWISE_ADAGRAD", emainplace_mode=EmainplaceModeDefinition(2, 3, 0.3)
    ),
}
