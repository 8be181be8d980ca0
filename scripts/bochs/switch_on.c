// A module for the guest of `scripts/emulate-avx512 --amx`. Linux 6.1 panics in Bochs if it
// manages AMX's state, so it boots without, and this switches AMX on. No one saves the registers.
#include <linux/module.h>
// This builds on the types of that.
#include <asm/fpu/xcr.h>

static int __init switch_on(void) {
  xsetbv(0, xgetbv(0) | XFEATURE_MASK_XTILE_CFG | XFEATURE_MASK_XTILE_DATA);
  return 0;
}

module_init(switch_on);
MODULE_LICENSE("unspecified");
