"""SwinDense: the stages, their outputs, and how weights reach them."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from ..ops.modes import any_size
from . import options as check
from .attention import WindowAttention
from .block import Block
from .feature_info import FeatureInfo
from .mmpretrain import accepts_mmpretrain_arguments
from .options import BACKENDS, BlockOptions, refuse
from .patches import PatchEmbed, PatchMerging, output_map
from .record import Workload
from .variants import VARIANTS
from .weights.architecture import Size, imagenet_source, size_name
from .weights.loading import Loadable, load_weights, remap_in_place
from .weights.pretrained_windows import windows_in


class Stage(nn.Module):
    """Blocks at one resolution, and the merging that leads to the next stage."""

    def __init__(self, blocks: list[Block], downsample: PatchMerging | None) -> None:
        super().__init__()
        self.blocks = nn.ModuleList(blocks)
        self.downsample = downsample

    def forward(self, x: Tensor) -> Tensor:
        """The map before merging, which is the stage's level of the pyramid."""
        for block in self.blocks:
            x = block(x)
        return x


class SwinDense(Loadable):
    """The Swin Transformer as a feature pyramid, for images of any height and width.

    Args:
        arch: "tiny", "small", "base" or "large". It sets `embed_dims`, `depths` and `num_heads`
            where they are not given.
        pretrained: Weights to load now: True for this size's ImageNet weights, or anything that
            `load_weights` takes. Those in `init_cfg` are loaded by `init_weights` instead.
        variant: "v1", "v2" or "mixer".
        pretrained_window_sizes: For V2, each stage's window in pretraining. It is needed only
            for weights that do not record it.
        backend: "auto" (the fastest proven path), "torch" (the portable fast path), "triton"
            (fused GPU kernels) or "reference" (the textbook form).
        shift_small_maps: False gives the official classifier's behaviour: on a map no larger
            than the window, nothing is shifted and the window shrinks to fit.

    The other arguments are those of mmdet's and mmseg's `SwinTransformer`. `convert_weights`
    may have either value, as the layout of weights is read from their keys. mmpretrain's
    arguments are taken too, and any that only it has, such as `img_size`, selects its defaults.

    Attributes:
        channels, strides: Of each map that `forward` returns.
        feature_info: The same, as timm's feature extractors give it.
    """

    @accepts_mmpretrain_arguments
    def __init__(
        self,
        arch: str = "tiny",
        *,
        pretrained: Any = None,
        variant: str = "v1",
        pretrained_window_sizes: Sequence[int] | None = None,
        backend: str = "auto",
        embed_dims: int | None = None,
        depths: Sequence[int] | None = None,
        num_heads: Sequence[int] | None = None,
        window_size: int | Sequence[int] = 7,
        in_channels: int = 3,
        out_indices: Sequence[int] | None = None,
        drop_path_rate: float = 0.1,
        frozen_stages: int = -1,
        with_cp: bool = False,
        use_abs_pos_embed: bool = False,
        pretrain_img_size: int | Sequence[int] = 224,
        patch_size: int = 4,
        strides: Sequence[int] | None = None,
        patch_norm: bool = True,
        mlp_ratio: float = 4,
        qkv_bias: bool = True,
        qk_scale: float | None = None,
        drop_rate: float = 0.0,
        attn_drop_rate: float = 0.0,
        act_cfg: Mapping[str, Any] | None = None,
        norm_cfg: Mapping[str, Any] | None = None,
        shift_small_maps: bool = True,
        convert_weights: bool = False,
        init_cfg: Any = None,
        **unknown: Any,
    ) -> None:
        super().__init__()
        for name, value in unknown.items():
            remedy = "if another backbone's config left it here, add _delete_=True"
            refuse(name, value, f"there is no such argument; {remedy}")
        if check.checkpoint_from(init_cfg) is not None and pretrained not in (None, False):
            refuse("init_cfg", init_cfg, "`pretrained` names weights too; give only one of them")
        self.variant = check.choice("variant", variant, tuple(VARIANTS))
        size = check.size_of(arch, variant, embed_dims, depths, num_heads)
        stages = len(size.depths)
        patch_size = check.square("patch_size", patch_size)
        check.check_strides(strides, patch_size, stages)
        check.flag("convert_weights", convert_weights)
        self.window_sizes = check.window_sizes(window_size, stages)
        options = BlockOptions(
            window_size=max(self.window_sizes),
            shift_small_maps=check.flag("shift_small_maps", shift_small_maps),
            mlp_ratio=check.positive("mlp_ratio", mlp_ratio),
            qkv_bias=check.flag("qkv_bias", qkv_bias),
            qk_scale=None if qk_scale is None else check.positive("qk_scale", qk_scale),
            drop_rate=check.rate("drop_rate", drop_rate),
            attn_drop_rate=check.rate("attn_drop_rate", attn_drop_rate),
            norm=check.norm_from(norm_cfg),
            activation=check.activation_from(act_cfg),
            with_cp=check.flag("with_cp", with_cp),
            backend=check.choice("backend", backend, BACKENDS),
        )
        outputs = range(stages) if out_indices is None else out_indices

        self.arch = size_name(size, variant)
        # A classifier's window shrinks with the map, so there a 0 does not tell which it was.
        own_windows = self.window_sizes if options.shift_small_maps else (0,) * stages
        self.given_pretrained_windows = check.pretrained_windows(
            pretrained_window_sizes, variant, own_windows
        )
        self.embed_dims, self.depths, self.num_heads = size.embed_dims, size.depths, size.num_heads
        self.window_size = options.window_size
        self.shift_small_maps = options.shift_small_maps
        self.feeds_classifier = not self.shift_small_maps
        self.in_channels = check.integer("in_channels", in_channels)
        self.out_indices = tuple(sorted(set(check.integers("out_indices", outputs, 0, stages - 1))))
        self.frozen_stages = check.integer("frozen_stages", frozen_stages, -1, stages)
        self.num_features = [size.embed_dims * 2**i for i in range(stages)]
        self.channels = tuple(self.num_features[i] for i in self.out_indices)
        self.strides = tuple(patch_size * 2**i for i in self.out_indices)
        self.feature_info = FeatureInfo.of(self.num_features, patch_size, self.out_indices)
        self.init_cfg = init_cfg
        self._loaded = False

        resize_norm = options.norm if check.flag("patch_norm", patch_norm) else nn.Identity
        self.patch_embed = PatchEmbed(self.in_channels, size.embed_dims, patch_size, resize_norm)
        grid = [max(s // patch_size, 1) for s in check.pair("pretrain_img_size", pretrain_img_size)]
        self.absolute_pos_embed = None
        if check.flag("use_abs_pos_embed", use_abs_pos_embed):
            self.absolute_pos_embed = nn.Parameter(torch.zeros(1, size.embed_dims, *grid))
        self.drop_after_pos = nn.Dropout(options.drop_rate)

        step = check.rate("drop_path_rate", drop_path_rate) / max(sum(size.depths) - 1, 1)
        parts = VARIANTS[variant]
        self.stages: Any = nn.ModuleList()
        for i, width in enumerate(self.num_features):
            first = sum(size.depths[:i])
            window, pretrained_window = self.window_sizes[i], self.given_pretrained_windows[i]
            options = replace(options, window_size=window, pretrained_window_size=pretrained_window)
            blocks = [
                parts.block(width, size.num_heads[i], j % 2 == 1, step * (first + j), options)
                for j in range(size.depths[i])
            ]
            merging = parts.merging(width, resize_norm, backend) if i < stages - 1 else None
            self.stages.append(Stage(blocks, merging))
        for i in self.out_indices:
            self.add_module(f"norm{i}", options.norm(self.num_features[i]))

        self.workload = self._share_workload()
        self._draw_weights()
        self._freeze()
        if pretrained not in (None, False):
            self.load_pretrained(pretrained)

    def forward(self, images: Tensor) -> tuple[Tensor, ...]:
        """(B, in_channels, H, W) -> one (B, C, h, w) map for each of `out_indices`.

        The maps are contiguous on the CPU, and channels-last on an accelerator.
        """
        if not torch.jit.is_tracing():
            self._check_input(images)
        with any_size():
            return self._pyramid(images)

    def _pyramid(self, images: Tensor) -> tuple[Tensor, ...]:
        x = self.patch_embed(images)
        if self.absolute_pos_embed is not None:
            positions = F.interpolate(self.absolute_pos_embed, x.shape[1:3], mode="bicubic")
            x = x + positions.permute(0, 2, 3, 1)
        x = self.drop_after_pos(x)

        pyramid = []
        for i, stage in enumerate(self.stages):
            x = stage(x)
            if i in self.out_indices:
                pyramid.append(output_map(getattr(self, f"norm{i}"), x))
            if i == self.out_indices[-1]:
                break
            x = stage.downsample(x)
        return tuple(pyramid)

    def init_weights(self) -> None:
        """Loads the weights that `init_cfg` names, unless others have been loaded already.

        mmengine calls this before training. Random weights are drawn on construction.
        """
        source = check.checkpoint_from(self.init_cfg)
        if source is not None and not self._loaded:
            self.load_pretrained(source)
        if self.frozen_stages >= 0:
            frozen = sum(p.numel() for p in self.parameters() if not p.requires_grad)
            logging.getLogger("swin_dense").info(
                f"The backbone's stem and {self.frozen_stages} of its {len(self.stages)} stages "
                f"are frozen: {frozen:,} parameters."
            )

    def train(self, mode: bool = True) -> "SwinDense":
        super().train(mode)
        self._freeze()
        return self

    def get_layer_depth(self, param_name: str, prefix: str = "") -> tuple[int, int]:
        """A parameter's layer and the number of layers, for mmpretrain's layer-wise decay.

        The stem is layer 0 and each block is one more. Output norms and heads are the last.
        """
        layers = sum(self.depths) + 2
        inside = param_name.startswith(prefix)
        part, *path = param_name.removeprefix(prefix).split(".")
        if not inside or part not in ("patch_embed", "stages"):
            return layers - 1, layers
        if part == "patch_embed":
            return 0, layers
        stage = int(path[0])
        block = int(path[2]) + 1 if path[1] == "blocks" else self.depths[stage]
        return sum(self.depths[:stage]) + block, layers

    def _check_input(self, images: Tensor) -> None:
        if images.ndim != 4 or images.shape[1] != self.in_channels or 0 in images.shape[2:]:
            raise ValueError(
                f"SwinDense takes images of shape (batch, {self.in_channels}, height, width), "
                f"not {tuple(images.shape)}. `in_channels` sets the number of channels."
            )

    def _share_workload(self) -> Workload | None:
        """The key under which `auto` finds its record. None if the kernels cannot run the model."""
        layers = [module for module in self.modules() if isinstance(module, WindowAttention)]
        head_dims = {layer.head_dim for layer in layers}
        if len(head_dims) != 1 or len(set(self.window_sizes)) > 1 or not layers[0].fits_kernels():
            return None
        workload = Workload(self.variant, self.window_size, head_dims.pop())
        for layer in layers:
            layer.workload = workload
        return workload

    def _draw_weights(self) -> None:
        # The paper's normal is truncated at +-2, a hundred deviations out: a plain one is the same.
        for name, parameter in self.named_parameters():
            if name.endswith(("relative_position_bias_table", "absolute_pos_embed")):
                nn.init.normal_(parameter, std=0.02)
        for module in self.modules():
            if isinstance(module, nn.Linear):
                nn.init.normal_(module.weight, std=0.02)
                if module.bias is not None:
                    nn.init.zeros_(module.bias)
        for stage in self.stages:
            for block in stage.blocks:
                block.adjust_initial_weights()

    def _freeze(self) -> None:
        """As in mmdet: 0 freezes the stem, and n also n stages with their output norms."""
        if self.frozen_stages < 0:
            return
        frozen = [self.patch_embed, self.drop_after_pos, *self.stages[: self.frozen_stages]]
        frozen += [getattr(self, f"norm{i}") for i in self.out_indices if i < self.frozen_stages]
        for module in frozen:
            module.eval().requires_grad_(False)
        if self.absolute_pos_embed is not None:
            self.absolute_pos_embed.requires_grad_(False)

    @property
    def pretrained_window_sizes(self) -> tuple[int, ...] | None:
        """For V2, each stage's window in pretraining, as given or as loaded since."""
        if self.variant != "v2":
            return None
        windows = windows_in(stage.blocks[0].attn.relative_coords_table for stage in self.stages)
        return windows.pretrained if windows else None

    def load_pretrained(self, source: Any) -> None:
        """What `pretrained=source` does."""
        if source is True:
            size = Size(self.embed_dims, self.depths, self.num_heads)
            source = imagenet_source(size, self.window_size, self.variant)
            if source is None:
                sizes = "the sizes tiny, small, base and large"
                if self.variant == "mixer":
                    sizes = "tiny with window_size=8, and base with window_size=7"
                refuse("pretrained", True, f"ImageNet weights exist only for {sizes}; name a file")
        load_weights(self, source)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any) -> None:
        # Both torch and mmengine come through here, before they visit the children.
        remap_in_place(state_dict, prefix, self)
        self._loaded |= any(prefix + key in state_dict for key in self.state_dict())
        super()._load_from_state_dict(state_dict, prefix, *args)
