// What NVRTC gives a kernel, for g++. It includes nothing, so that a module builds quickly.

#define __global__
#define __device__
#define __shared__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __launch_bounds__(...)
#define __syncthreads() shim::barrier(__LINE__)
#define LOAD(type, base, offset) (*(const type*)shim::reach(base, offset, sizeof(type), nullptr))
#define STORE(type, base, offset, value)                                         \
  do {                                                                           \
    const type stored = value;                                                   \
    *(type*)shim::reach(base, offset, sizeof(type), (const shim::Byte*)&stored) = stored; \
  } while (0)

namespace shim {
typedef unsigned char Byte;
typedef unsigned long long Wide;
#ifdef __aarch64__
typedef __fp16 Half;
#else
typedef _Float16 Half;
#endif

struct Position { unsigned x; };
enum Factor { F16, BF16, TF32, I8 };

// Becomes whatever pointer a kernel takes.
struct Pointer {
  void* address;
  template <class T> operator T*() const { return (T*)address; }
};

// Checks an access and gives its address. `stored` is null for a load.
void* reach(const void* base, long long offset, int bytes, const Byte* stored);
void barrier(int line);
Wide exchange(Wide x, int distance);
void tile_product(Factor factor, void* const sums[4], const unsigned words[6]);

template <class To, class From> inline To bits(From x) { return __builtin_bit_cast(To, x); }

// As PTX's cvt: the nearest integer towards zero that there is, and 0 for NaN.
template <class To> inline To saturated(double x) {
  const To least = To(-1) < 0 ? To(1) << (8 * sizeof(To) - 1) : 0, greatest = ~least;
  return x != x ? 0 : x <= (double)least ? least : x >= (double)greatest ? greatest : (To)x;
}
}  // namespace shim

extern shim::Position threadIdx, blockIdx, blockDim, gridDim;
extern unsigned char shared[];

#define SHIM_PAIR(name, type) struct name##2 { type x, y; };
#define SHIM_VECTORS(name, type) SHIM_PAIR(name, type) struct name##4 { type x, y, z, w; };
SHIM_VECTORS(int, int)
SHIM_VECTORS(uint, unsigned)
SHIM_VECTORS(float, float)
SHIM_PAIR(longlong, long long)
SHIM_PAIR(ulonglong, shim::Wide)
SHIM_PAIR(double, double)

#define SHIM_MATH(name) extern "C" float name##f(float) noexcept; extern "C" double name(double) noexcept;
SHIM_MATH(fabs)
SHIM_MATH(sqrt)
SHIM_MATH(floor)
SHIM_MATH(ceil)
SHIM_MATH(trunc)
SHIM_MATH(rint)
extern "C" float fmaf(float, float, float) noexcept;
extern "C" double fma(double, double, double) noexcept;

#define SHIM_CASTS(name, type)                                                  \
  inline type __float2##name##_rz(float x) { return shim::saturated<type>(x); } \
  inline type __double2##name##_rz(double x) { return shim::saturated<type>(x); }
SHIM_CASTS(int, int)
SHIM_CASTS(uint, unsigned)
SHIM_CASTS(ll, long long)
SHIM_CASTS(ull, shim::Wide)

inline unsigned __float_as_uint(float x) { return shim::bits<unsigned>(x); }
inline float __uint_as_float(unsigned x) { return shim::bits<float>(x); }
inline long long __double_as_longlong(double x) { return shim::bits<long long>(x); }
inline double __longlong_as_double(long long x) { return shim::bits<double>(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __popcll(shim::Wide x) { return __builtin_popcountll(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }
template <class T> inline T __shfl_xor_sync(unsigned, T x, int distance) { return shim::exchange(x, distance); }

// The functions that are PTX on a GPU. Like it, they keep no NaN's payload.
inline float shim_plain(float x) { return x != x ? __uint_as_float(0x7fffffff) : x; }
inline float from_half(unsigned short x) { return shim_plain(shim::bits<shim::Half>(x)); }
inline unsigned short to_half(float x) { return x != x ? 0x7fff : shim::bits<unsigned short>((shim::Half)x); }

#ifdef SHIM_HAS_MIN_F32
inline float min_f32(float x, float y) {
  return shim_plain(x < y || x != x || (x == y && __builtin_signbit(x)) ? x : y);
}
#endif
#ifdef SHIM_HAS_MAX_F32
inline float max_f32(float x, float y) {
  return shim_plain(x > y || x != x || (x == y && __builtin_signbit(y)) ? x : y);
}
#endif

// A row's offset comes from the thread that names it, and must be aligned as a vector is.
inline unsigned shim_row(unsigned char* base, long long offset, int thread, int at, int bytes) {
  const auto* row = (const shim::Byte*)shim::reach(base, shim::exchange(offset, threadIdx.x % 32 ^ thread), 16, nullptr);
  return bytes == 4 ? ((const unsigned*)row)[at] : ((const unsigned short*)row)[at];
}
#define SHIM_TILE_LOAD(name, word)                                                                            \
  inline void name(unsigned* r0, unsigned* r1, unsigned* r2, unsigned* r3, unsigned char* base, long long offset) { \
    const int group = threadIdx.x % 32 / 4, member = threadIdx.x % 4;                                         \
    unsigned* const words[] = {r0, r1, r2, r3};                                                               \
    for (int first = 0; first < 32; first += 8) *words[first / 8] = word;                                     \
  }
SHIM_TILE_LOAD(tile_load, shim_row(base, offset, first + group, member, 4))
SHIM_TILE_LOAD(transposed_tile_load, shim_row(base, offset, first + 2 * member, group, 2) |
                                         shim_row(base, offset, first + 2 * member + 1, group, 2) << 16)

#define SHIM_TILE_PRODUCT(name, factor, Sum)                                                       \
  inline void tile_product_##name(Sum* c0, Sum* c1, Sum* c2, Sum* c3, unsigned a0, unsigned a1,    \
                                  unsigned a2, unsigned a3, unsigned b0, unsigned b1) {            \
    void* const sums[] = {c0, c1, c2, c3};                                                         \
    const unsigned words[] = {a0, a1, a2, a3, b0, b1};                                             \
    shim::tile_product(shim::factor, sums, words);                                                 \
  }
SHIM_TILE_PRODUCT(f16, F16, float)
SHIM_TILE_PRODUCT(bf16, BF16, float)
SHIM_TILE_PRODUCT(f32, TF32, float)
SHIM_TILE_PRODUCT(i8, I8, int)
