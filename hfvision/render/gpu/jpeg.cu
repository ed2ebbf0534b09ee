// Decodes packed windows of JPEGs, to the same pixels as codecs/jpeg and libjpeg-turbo.
//
// The data may be anything. Each symbol advances a block, no read passes the window's last word, and the place of each
// write follows from the head alone, which the host has checked.

// The entropy-coded data of one segment.
struct BitReader {
    const u32* words;
    i64 next_word, last_word;
    u64 buffer;  // its highest `count` bits come next
    int count;

    __device__ void refill() {
        if (count < 32) {
            u32 word = words[next_word < last_word ? next_word : last_word];
            word = word << 24 | (word & 0xFF00) << 8 | (word >> 8 & 0xFF00) | word >> 24;
            buffer |= (u64)word << (32 - count);
            count += 32;
            next_word++;
        }
    }

    __device__ void skip(int bits) {
        buffer <<= bits;
        count -= bits;
    }
};

// Reads one symbol, moves `coefficient` to the one that it sets, and returns that one's value.
// The entries of the look-up are described in codecs/jpeg/huffman.py.
__device__ int read_symbol(BitReader& reader, const u32* lookup, int table, int& coefficient) {
    reader.refill();
    u32 word = reader.buffer >> 32;
    u32 entry = lookup[table + (word >> (32 - SHORT_BITS))];
    if ((entry & 255) == 0) entry = lookup[(entry >> 8) + (word >> 16 & ((1 << (16 - SHORT_BITS)) - 1))];
    int bits = entry & 255, range = 1 << (entry >> 16 & 255);
    reader.skip(bits);
    coefficient = (coefficient + (entry >> 8 & 255)) | entry >> 24;
    int value = word >> (32 - bits) & (range - 1);
    return 2 * value < range ? value - (range - 1) : value;
}

// Turns 64 coefficients into SIDE x SIDE samples, with libjpeg's rounding. LEVEL is the logarithm of SIDE.
template <int LEVEL>
__device__ void inverse_dct(const int* block, u8* out, i64 stride) {
    const int SIDE = 1 << LEVEL, FIRST_SHIFT = DCT_BITS[LEVEL] - 2, SECOND_SHIFT = DCT_BITS[LEVEL] + 5;
    struct alignas(SIDE) Row { u8 samples[SIDE]; };
    int rows[SIDE][8];
#pragma unroll
    for (int u = 0; u < 8; u++) {
#pragma unroll
        for (int y = 0; y < SIDE; y++) {
            int sum = 1 << (FIRST_SHIFT - 1);
#pragma unroll
            for (int v = 0; v < 8; v++) sum += DCT_WEIGHTS[LEVEL][y][v] * block[8 * v + u];
            rows[y][u] = sum >> FIRST_SHIFT;
        }
    }
#pragma unroll
    for (int y = 0; y < SIDE; y++) {
        Row row;
#pragma unroll
        for (int x = 0; x < SIDE; x++) {
            int sum = 1 << (SECOND_SHIFT - 1);
#pragma unroll
            for (int u = 0; u < 8; u++) sum += DCT_WEIGHTS[LEVEL][x][u] * rows[y][u];
            row.samples[x] = clamp((sum >> SECOND_SHIFT) + 128, 0, 255);
        }
        *(Row*)(out + y * stride) = row;
    }
}

// The samples of one component, for all MCUs of the window.
struct Plane {
    u8* samples;
    i64 stride;
};

__device__ Plane plane_of(const JpegHead& head, u8* planes, int component) {
    i64 luma_stride = head.columns * head.across * head.luma_side, chroma_stride = head.columns * head.chroma_side;
    if (component == 0) return {planes, luma_stride};
    u8* blue = planes + luma_stride * head.rows * head.down * head.luma_side;
    return {blue + (component - 1) * chroma_stride * head.rows * head.chroma_side, chroma_stride};
}

// Transforms the block of that `number` in an MCU into its plane. `row` and `column` count from the window's first MCU.
__device__ void store_block(const JpegHead& head, u8* planes, const int* block, int number, int row, int column) {
    int component = clamp(number - head.across * head.down + 1, 0, 2), side = head.chroma_side;
    if (component == 0) {
        side = head.luma_side;
        row = row * head.down + number / head.across;
        column = column * head.across + number % head.across;
    }
    Plane plane = plane_of(head, planes, component);
    u8* out = plane.samples + side * (row * plane.stride + column);
    if (side == 8) inverse_dct<3>(block, out, plane.stride);
    else if (side == 4) inverse_dct<2>(block, out, plane.stride);
    else if (side == 2) inverse_dct<1>(block, out, plane.stride);
    else inverse_dct<0>(block, out, plane.stride);
}

// One thread decodes one segment of one source into its planes.
KERNEL decode_segments(i64 blocks_per_item, const Source* sources, const u8* sent, u8* scratch) {
    const Task task = task_of(blocks_per_item);
    const Source& source = sources[task.item];
    if (source.jpeg < 0) return;
    const u8* packed = sent + source.jpeg;
    const JpegHead& head = *(const JpegHead*)packed;
    if (task.number >= head.segments) return;
    const Segment segment = ((const Segment*)(packed + sizeof(JpegHead)))[task.number];
    const u32* lookup = (const u32*)(packed + head.lookup);

    BitReader reader = {(const u32*)(packed + head.bits), segment.position / 32, head.last_word, 0, 0};
    reader.refill();
    reader.skip(segment.position % 32);
    short dc[3] = {segment.dc[0], segment.dc[1], segment.dc[2]};
    int luma_blocks = head.across * head.down;
    for (int column = segment.column; column < segment.column + segment.mcus; column++) {
        for (int number = 0; number < luma_blocks + head.components - 1; number++) {
            int component = clamp(number - luma_blocks + 1, 0, 2), coefficient = -1, block[64] = {};
            const u16* steps = head.steps + 64 * component;
            dc[component] += read_symbol(reader, lookup, head.selectors[2 * component], coefficient);
            block[0] = dc[component] * steps[0];
            for (int table = head.selectors[2 * component + 1]; coefficient < 63;) {
                int value = read_symbol(reader, lookup, table, coefficient);
                block[ZIGZAG[coefficient & 63]] = value * steps[coefficient & 63];
            }
            if (column >= head.first_column) {
                int row = segment.row - head.first_row;
                store_block(head, scratch + source.planes, block, number, row, column - head.first_column);
            }
        }
        if ((segment.row * head.scan_columns + column + 1) % head.restart_interval == 0) {
            reader.skip(reader.count % 8);
            dc[0] = dc[1] = dc[2] = 0;
        }
    }
}

// The chroma at a pixel, with libjpeg's smooth upsampling: the nearer row and column count three times.
__device__ int chroma_at(const JpegHead& head, Plane plane, int y, int x) {
    if (head.chroma_across == 1) return plane.samples[y * plane.stride + x];
    int row = y / head.chroma_down, column = x / 2;
    int other_row = clamp(row + (y % 2 * 2 - 1) * (head.chroma_down - 1), 0, head.chroma_height - 1);
    int other_column = clamp(column + (x % 2 * 2 - 1) * head.chroma_reach, 0, head.chroma_width - 1);
    const u8 *near = plane.samples + row * plane.stride, *far = plane.samples + other_row * plane.stride;
    int bias = head.chroma_down == 2 ? (x % 2 ? 7 : 8) : (x % 2 ? 8 : 4);
    return (3 * (3 * near[column] + far[column]) + 3 * near[other_column] + far[other_column] + bias) >> 4;
}

// Multiplies by `factor` / 65536, and rounds as codecs/jpeg/window.py does.
__device__ int scaled(int value, int factor) { return ((2 * value * factor >> 16) + 1) >> 1; }

// One thread makes one upright RGB pixel of one source.
KERNEL convert_planes(i64 blocks_per_item, const Source* sources, const u8* sent, u8* scratch) {
    const Task task = task_of(blocks_per_item);
    const Source& source = sources[task.item];
    if (task.number >= (i64)source.decoded_height * source.decoded_width) return;
    const JpegHead& head = *(const JpegHead*)(sent + source.jpeg);
    int down = task.number / source.decoded_width, across = task.number % source.decoded_width;
    if (source.is_upside_down) down = source.decoded_height - 1 - down;
    if (source.is_mirrored) across = source.decoded_width - 1 - across;
    int y = head.window_top + (source.is_transposed ? across : down);
    int x = head.window_left + (source.is_transposed ? down : across);

    u8* planes = scratch + source.planes;
    int luma = planes[y * plane_of(head, planes, 0).stride + x], blue = 0, red = 0;
    if (head.components == 3) {
        blue = chroma_at(head, plane_of(head, planes, 1), y, x) - 128;
        red = chroma_at(head, plane_of(head, planes, 2), y, x) - 128;
    }
    u8* out = scratch + source.decoded + 3 * (i64)task.number;
    out[0] = clamp(luma + red + scaled(red, 26345), 0, 255);
    out[1] = clamp(luma - red + ((blue * -22554 + red * 18734 + 32768) >> 16), 0, 255);
    out[2] = clamp(luma + 2 * blue + scaled(blue, -14942), 0, 255);
}
