#!/usr/bin/env bash
# Runs the C++ tests on an emulated Ice Lake, for AVX-512 and its VNNI, which qemu-user lacks.
#
#     bash tools/test_under_bochs.sh /boot/vmlinuz-...
#
# It needs cmake, ninja, a Linux kernel, and Debian's ccache, bochs, bochs-term, bochsbios, vgabios,
# busybox-static, cpio, isolinux, syslinux-common and xorriso.
set -euo pipefail
kernel=$(realpath "${1:?give the path of an x86-64 Linux kernel}")
cd "$(dirname "$0")/.."
export CCACHE_BASEDIR=$PWD

cmake -S . -B build/bochs -G Ninja --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DCMAKE_CXX_COMPILER_LAUNCHER=ccache -DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON \
  -DCMAKE_EXE_LINKER_FLAGS=-static -DRT_TESTS=ON -DRT_CUDA=OFF
cmake --build build/bochs --target backend_tests standalone
cd build/bochs
rm -f serial.txt
mkdir -p root/{proc,tmp} disc
cp backend_tests standalone /bin/busybox root
cat >root/init <<'END'
#!/busybox sh
/busybox mount -t proc proc /proc
/busybox grep -o avx512_vnni /proc/cpuinfo
/standalone
/backend_tests
echo The end
/busybox sleep 1d
END
chmod +x root/init
(cd root && find . | cpio --create --format=newc --quiet) >disc/initrd
cp "$kernel" disc/linux
cp /usr/lib/ISOLINUX/isolinux.bin /usr/lib/syslinux/modules/bios/ldlinux.c32 disc
# Bochs misreports these features, and Linux would answer by turning all of AVX off.
echo "default linux initrd=initrd console=ttyS0,115200 quiet mitigations=off" \
  "clearcpuid=xsaves,xsavec,fsrm,pku,ospke nopku" >disc/isolinux.cfg
xorriso -as mkisofs -quiet -o boot.iso -b isolinux.bin -no-emul-boot -boot-load-size 4 \
  -boot-info-table disc

echo continue >debugger.txt
# Nobody reads its screen, so a blinking cursor or a speed display would fill it and block.
TERM=vt100 timeout --signal=KILL 1h bochs-bin -q -f /dev/null -rc debugger.txt 'megs: 1024' \
  'cpu: model=corei7_icelake_u, ips=200000000' 'log: /dev/null' \
  'display_library: term, options=hideIPS' \
  'ata0-master: type=cdrom, path=boot.iso, status=inserted' 'boot: cdrom' \
  'com1: enabled=1, mode=file, dev=serial.txt' </dev/null >screen.txt 2>&1 &
emulator=$!
until grep -qs "The end" serial.txt || ! kill -0 $emulator; do sleep 5; done
kill -KILL -- -$emulator
cat serial.txt

# Bochs 2.7 rounds float16's ties away from zero, so these fail already with AVX2.
misjudged='^(every_float16_|copy_converts_between|copy_splits_large|dequantizing_gives)'
grep -q "on the avx512 kernels" serial.txt
grep -q avx512_vnni serial.txt
grep -q " passed, " serial.txt
if grep -a FAILED serial.txt | grep -Ev "$misjudged"; then exit 1; fi
echo "== passed in $SECONDS s"
