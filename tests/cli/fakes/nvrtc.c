// An NVRTC of version MAJOR.MINOR, which compiles anything at once.

#include <string.h>

#define OUTPUT(name, text)                             \
  int nvrtcGet##name##Size(void* unit, size_t* size) { \
    *size = sizeof text;                               \
    return 0;                                          \
  }                                                    \
  int nvrtcGet##name(void* unit, char* out) {          \
    memcpy(out, text, sizeof text);                    \
    return 0;                                          \
  }

OUTPUT(ProgramLog, "")
OUTPUT(CUBIN, "\177ELF")

int nvrtcVersion(int* major, int* minor) {
  *major = MAJOR;
  *minor = MINOR;
  return 0;
}

int nvrtcCreateProgram(void) { return 0; }
int nvrtcCompileProgram(void) { return 0; }
int nvrtcDestroyProgram(void) { return 0; }
const char* nvrtcGetErrorString(void) { return ""; }
