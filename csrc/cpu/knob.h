#pragma once
#ifdef BNEXT_KNOBS
extern "C" long bnext_knob(const char*, long);
extern "C" int bnext_knob_epoch;
#define KNOB(name, value)            \
  ([] {                              \
    static int epoch = -1;           \
    static long v;                   \
    if (epoch != bnext_knob_epoch) { \
      v = bnext_knob(#name, value);  \
      epoch = bnext_knob_epoch;      \
    }                                \
    return int64_t(v);               \
  }())
#else
#define KNOB(name, value) int64_t(value)
#endif
