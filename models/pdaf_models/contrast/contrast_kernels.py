"""Compiled: the gradient energies of an image at three scales, in one pass over its pixels."""

import cython
import numpy as np

if not cython.compiled:
    from math import ceil

    from pdaf_models.kernel_support import (
        Float32,
        Floats,
        Index,
        Words,
        advance,
        allocate_floats,
        view_floats,
        view_words,
    )


@cython.final
@cython.cclass
class Blocks:
    """The means of equal blocks of an image. A remainder at the right or bottom is dropped."""

    height: Index
    width: Index
    row_count: Index
    column_count: Index
    means: Floats
    column_sums: Floats
    """Sums over the image rows of the current row of blocks."""
    summed_row_count: Index
    stored_count: Index

    @cython.cfunc
    @cython.exceptval(check=False)
    def finish_row(self) -> cython.void:
        """Count one image row as summed, and store the means if it completes its blocks."""
        self.summed_row_count += 1
        if self.summed_row_count < self.height:
            return
        sums: Floats = self.column_sums
        means: Floats = advance(self.means, self.stored_count)
        scale: Float32 = 1.0 / (self.height * self.width)
        count: Index = self.column_count
        # The compiler vectorises these loops only for a constant block width.
        if self.width == 1:
            for x in range(count):
                means[x] = sums[x] * scale
        elif self.width == 3:
            for x in range(count):
                means[x] = (sums[3 * x] + sums[3 * x + 1] + sums[3 * x + 2]) * scale
        elif self.width == 12:
            for x in range(count):
                means[x] = _compute_sum(advance(sums, x * 12), 12) * scale
        else:
            for x in range(count):
                means[x] = _compute_sum(advance(sums, x * self.width), self.width) * scale
        for x in range(count * self.width):
            sums[x] = 0
        self.summed_row_count = 0
        self.stored_count += count

    @cython.cfunc
    def reset(self) -> cython.void:
        """Start another image."""
        self.summed_row_count = self.stored_count = 0
        for x in range(self.column_count * self.width):
            self.column_sums[x] = 0

    @cython.cfunc
    def compute_mean(self) -> float:
        total: float = 0
        for row in range(self.row_count):
            total += _compute_sum(advance(self.means, row * self.column_count), self.column_count)
        return total / max(self.row_count * self.column_count, 1)

    @cython.cfunc
    def add_tile_means(self, tile_columns: Index, tile_rows: Index, tiles: Floats) -> cython.void:
        """Add to `tiles` the means over equal tiles, with blocks weighted by their overlap."""
        count: Index = self.column_count
        if not self.row_count * count:
            return
        arena: list[object] = []
        tile_height: float = float(self.row_count) / tile_rows
        tile_width: float = float(count) / tile_columns
        for tile_row in range(tile_rows):
            line: Floats = allocate_floats(arena, count)
            for row in range(self.row_count):
                weight: Float32 = _compute_overlap(row, tile_row * tile_height, tile_height)
                if weight > 0:
                    means: Floats = advance(self.means, row * count)
                    for x in range(count):
                        line[x] += weight * means[x]
            for tile_column in range(tile_columns):
                start: float = tile_column * tile_width
                first: Index = int(start)
                end: Index = cython.cast(Index, ceil(start + tile_width))
                total: float = 0
                for x in range(first, min(end, count)):
                    total += line[x] * _compute_overlap(x, start, tile_width)
                tiles[tile_row * tile_columns + tile_column] += total


@cython.final
@cython.cclass
class Scale:
    """One level of the pyramid: it bins an image and sums its squared gradients."""

    column_count: Index
    binned: Blocks
    energy: Blocks

    @cython.cfunc
    @cython.exceptval(check=False)
    def add_gradients(self, row: Floats, previous: Floats) -> cython.void:
        sums: Floats = self.energy.column_sums
        for x in range(self.column_count - 1):
            vertical: Float32 = row[x] - previous[x]
            horizontal: Float32 = previous[x + 1] - previous[x]
            sums[x] += vertical * vertical + horizontal * horizontal
        self.energy.finish_row()

    @cython.cfunc
    def scan_image(self, pixels: Floats, row_count: Index) -> cython.void:
        self.binned.reset()
        self.energy.reset()
        count: Index = self.column_count
        sums: Floats = self.binned.column_sums
        for y in range(row_count):
            row: Floats = advance(pixels, y * count)
            for x in range(count):
                sums[x] += row[x]
            self.binned.finish_row()
            if y:
                self.add_gradients(row, advance(pixels, (y - 1) * count))

    @cython.cfunc
    def scan_integer_image(
        self, pixels: Words, start: Index, row_count: Index, white_level: Float32
    ) -> Index:
        """`scan_image` of the pixels from index `start`. Returns the count at `white_level`."""
        self.binned.reset()
        self.energy.reset()
        arena: list[object] = []
        count: Index = self.column_count
        sums: Floats = self.binned.column_sums
        row: Floats = allocate_floats(arena, count)
        previous: Floats = allocate_floats(arena, count)
        clipped_count: cython.int = 0
        for y in range(row_count):
            for x in range(count):
                value: Float32 = float(pixels[start + y * count + x])
                row[x] = value
                sums[x] += value
                clipped_count += value >= white_level
            self.binned.finish_row()
            if y:
                self.add_gradients(row, previous)
            row, previous = previous, row
        return clipped_count


def measure_energies(
    pixels: np.ndarray,
    black_level: float,
    white_level: Float32,
    binning: Index,
    block_side: Index,
    trimmed_fraction: float,
    tile_columns: Index,
    tile_rows: Index,
) -> tuple[float, float, float, float, list[float], int, float, float]:
    """Measure C-contiguous uint16 or float32 `pixels`, as [..., row, column].

    Returns the gradient energies over squared brightness (unbinned, binned once, binned twice, the
    trimmed mean of the unbinned blocks, and the unbinned then the binned tiles), the count of
    pixels at `white_level`, the mean level, and the brightness above `black_level`.
    """
    pixel_count: Index = pixels.size
    if not pixel_count:
        raise ValueError(f"pixels must not be empty, got the shape {pixels.shape}")
    row_count: Index = pixels.shape[pixels.ndim - 2]
    column_count: Index = pixels.shape[pixels.ndim - 1]
    image_size: Index = row_count * column_count
    image_count: Index = pixel_count // image_size

    arena: list[object] = []
    fine = _make_scale(arena, row_count, column_count, binning, block_side)
    coarse = _make_scale(arena, fine.binned.row_count, fine.binned.column_count, binning, 1)
    very_coarse = _make_scale(
        arena, coarse.binned.row_count, coarse.binned.column_count, binning, 1
    )
    block_count: Index = fine.energy.row_count * fine.energy.column_count
    all_blocks: Floats = allocate_floats(arena, image_count * block_count)
    tile_count: Index = tile_columns * tile_rows
    tiles: Floats = allocate_floats(arena, 2 * tile_count)
    clipped_count: Index = 0
    mean: float = 0
    fine_mean: float = 0
    coarse_mean: float = 0
    very_coarse_mean: float = 0
    for image in range(image_count):
        fine.energy.means = advance(all_blocks, image * block_count)
        if pixels.itemsize == 2:
            words: Words = view_words(pixels, pixel_count)
            clipped_count += fine.scan_integer_image(
                words, image * image_size, row_count, white_level
            )
        else:
            floats: Floats = advance(view_floats(pixels, pixel_count), image * image_size)
            fine.scan_image(floats, row_count)
            clipped_count += image_size - _count_below(floats, image_size, white_level)
        coarse.scan_image(fine.binned.means, fine.binned.row_count)
        very_coarse.scan_image(coarse.binned.means, coarse.binned.row_count)
        mean += fine.binned.compute_mean() / image_count
        fine_mean += fine.energy.compute_mean() / image_count
        coarse_mean += coarse.energy.compute_mean() / image_count
        very_coarse_mean += very_coarse.energy.compute_mean() / image_count
        fine.energy.add_tile_means(tile_columns, tile_rows, tiles)
        coarse.energy.add_tile_means(tile_columns, tile_rows, advance(tiles, tile_count))

    # Near black, the difference is mostly noise and must not be the divisor.
    brightness: float = max(mean - black_level, mean / 8, 1e-6)
    scale: float = 1 / (brightness * brightness)
    return (
        fine_mean * scale,
        coarse_mean * scale,
        very_coarse_mean * scale,
        _compute_trimmed_mean(all_blocks, image_count * block_count, trimmed_fraction) * scale,
        [tiles[index] * scale / image_count for index in range(2 * tile_count)],
        clipped_count,
        mean,
        brightness,
    )


@cython.cfunc
def _make_blocks(arena: list[object], row_count: Index, column_count: Index, side: Index) -> Blocks:
    blocks: Blocks = Blocks.__new__(Blocks)
    blocks.height, blocks.width = max(min(side, row_count), 1), max(min(side, column_count), 1)
    blocks.row_count, blocks.column_count = row_count // blocks.height, column_count // blocks.width
    blocks.means = allocate_floats(arena, blocks.row_count * blocks.column_count)
    blocks.column_sums = allocate_floats(arena, column_count)
    return blocks


@cython.cfunc
def _make_scale(
    arena: list[object], row_count: Index, column_count: Index, binning: Index, block_side: Index
) -> Scale:
    scale: Scale = Scale.__new__(Scale)
    scale.column_count = column_count
    scale.binned = _make_blocks(arena, row_count, column_count, binning)
    scale.energy = _make_blocks(arena, row_count - 1, column_count - 1, block_side)
    return scale


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _compute_sum(values: Floats, count: Index) -> Float32:
    total: Float32 = 0
    for index in range(count):
        total += values[index]
    return total


@cython.cfunc
@cython.exceptval(check=False)
def _count_below(values: Floats, count: Index, limit: Float32) -> Index:
    total: cython.int = 0
    for index in range(count):
        total += values[index] < limit
    return total


@cython.cfunc
@cython.inline
@cython.exceptval(check=False)
def _compute_overlap(index: Index, start: float, size: float) -> float:
    """Return the fraction of the interval [start, start + size] that cell `index` covers."""
    return max(min(start + size, index + 1.0) - max(start, float(index)), 0.0) / size


@cython.cfunc
def _compute_trimmed_mean(values: Floats, count: Index, fraction: float) -> float:
    """Return the mean of the smallest `fraction` of `values`, which are not negative."""
    kept_count: Index = cython.cast(Index, ceil(fraction * count))
    # Bisection takes only vectorised counts, and is faster than a selection that branches.
    low: Float32 = 0
    high: Float32 = 2 * _compute_sum(values, count) / (count - kept_count + 1)
    limit: Float32 = 0
    for _ in range(64):
        limit = (low + high) / 2
        smaller_count: Index = _count_below(values, count, limit)
        if smaller_count == kept_count:
            break
        if smaller_count < kept_count:
            low = limit
        else:
            high = limit
    # Values that tie at the limit are made up for by the second term.
    total: float = 0
    for index in range(count):
        total += values[index] if values[index] < limit else 0
    return (total + float(limit) * (kept_count - smaller_count)) / max(kept_count, 1)
