"""Adds the guards that Dynamo leaves out, though a result may depend on them."""

from __future__ import annotations

import math
from typing import Any

from torch._dynamo import config
from torch._dynamo.guards import GuardBuilder, install_guard
from torch._dynamo.source import GlobalStateSource
from torch._guards import TracingContext
from torch.autograd import forward_ad
from torch.nn.modules import module as modules


def guard_everything() -> None:
    """Dynamo builds its guards after the backend has returned, so these settings have to stay."""
    config.skip_nnmodule_hook_guards = False
    config.skip_tensor_guards_with_matching_dict_tags = False
    config.skip_no_tensor_aliasing_guards_on_parameters = False
    constants = [
        guard.originating_source
        for guard in TracingContext.get().guards_context.dynamo_guards
        if guard.create_fn in (GuardBuilder.CONSTANT_MATCH, GuardBuilder.EQUALS_MATCH)
    ]
    install_guard(*(source.make_guard(_sign_of_zero) for source in constants))
    install_guard(GlobalStateSource().make_guard(_global_state))


def _global_state(builder: Any, guard: Any) -> None:
    """Hooks on all modules, and forward-mode differentiation."""

    def state() -> tuple[int, ...]:
        hooks = modules._global_forward_hooks, modules._global_forward_pre_hooks
        return *map(len, hooks), forward_ad._current_level

    traced = state()
    builder.guard_manager.root.add_lambda_guard(
        lambda _: state() == traced, ["global hooks or the dual level changed"], guard.user_stack
    )


def _sign_of_zero(builder: Any, guard: Any) -> None:
    """A float is guarded by `==`, to which -0.0 is 0.0."""
    if type(value := builder.get(guard)) is float and value == 0:
        sign = math.copysign(1, value)
        builder.get_guard_manager(guard).add_lambda_guard(
            lambda x: math.copysign(1, x) == sign, [f"{guard.name} is {value}"], guard.user_stack
        )
