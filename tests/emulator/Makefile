# Run through ./build, which sets OUT and VARIANT and holds a lock.

KERNEL_DIR := ../../kernels
vpath %.cu $(KERNEL_DIR) .

ALL_KERNELS := $(basename $(notdir $(wildcard $(KERNEL_DIR)/*.cu *.cu)))
modules = $(1:%=$(OUT)/kernels/%.so)
WANTED := $(call modules,$(or $(HSCAN_EMULATOR_KERNELS),$(ALL_KERNELS)))
ORPHANS := $(filter-out $(call modules,$(ALL_KERNELS)),$(wildcard $(OUT)/kernels/*.so))
OBJECTS := $(patsubst %.cpp,$(OUT)/%.o,$(wildcard *.cpp))

FLAGS := -std=c++17 -O2 -g1 -fPIC -fno-plt -fvisibility=hidden -fno-strict-aliasing \
         -fno-exceptions -fno-stack-protector -MMD -MP
ifeq ($(shell uname -m),x86_64)
  # A hardware shadow stack would not survive a switch of fibers.
  FLAGS += -mpopcnt -fcf-protection=none
else
  # Nor would a check on the targets of jumps.
  FLAGS += -mbranch-protection=none
endif

KERNEL_FLAGS := -x c++ -I$(KERNEL_DIR) -include intrinsics.h -fsigned-char -ffp-contract=off \
                -fno-threadsafe-statics -Wno-attributes
ifeq ($(VARIANT),checked)
  FLAGS += -DEMU_CHECKS=1
  # Only the instrumentation is used: checks.cpp stands in for the sanitizers' libraries.
  KERNEL_FLAGS += -fsanitize=thread --param=tsan-instrument-func-entry-exit=0 \
                  --param=tsan-distinguish-volatile=1 -fno-sanitize-recover=all \
                  -fsanitize=alignment,bounds-strict,shift-exponent \
                  -fsanitize=signed-integer-overflow,integer-divide-by-zero
else
  FLAGS += -DEMU_CHECKS=0
endif

.PHONY: all
all: $(OUT)/libcuda.so $(WANTED)
	$(if $(ORPHANS),rm -f $(ORPHANS))

# Libraries are renamed into place, because running processes may have the old ones mapped.
# cudarc closes the library after probing for it, hence nodelete.
$(OUT)/libcuda.so: $(OBJECTS)
	g++ -shared -pthread -Wl,-soname,libcuda.so,-z,nodelete,-z,defs $^ -ldl -o $@.new
	mv $@.new $@

$(OUT)/%.o: %.cpp Makefile
	g++ $(FLAGS) -Wall -Wextra -c $< -o $@

$(OUT)/kernels/%.so: %.cu Makefile | $(OUT)/libcuda.so
	mkdir -p $(@D)
	g++ $(FLAGS) $(KERNEL_FLAGS) -MT $@ -c $< -o $(@:.so=.o)
	g++ -shared -Wl,-z,defs $(@:.so=.o) $(OUT)/libcuda.so -o $@.new
	mv $@.new $@

-include $(OBJECTS:.o=.d) $(WANTED:.so=.d)
