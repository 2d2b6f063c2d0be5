/* A ROM of 64 KiB that enters long mode with AVX-512 and AMX, makes the calls that tests/bochs.py
   has listed, and writes the result to the serial port. A fault ends the emulator early. */
        .set ROM, 0xf0000
        .set PAGES, 0x100000
        .set STACK, 0x90000
        .set PLAN, 0x110000         /* the kernel, its arguments, tasks, the result, its bytes */
        .set SERIAL, 0x3f8

        .code16
start:  cli
        lgdtl %cs:table - start
        mov $0x40620, %eax          /* PAE, FXSAVE, SSE exceptions, XSAVE */
        mov %eax, %cr4
        mov $PAGES, %eax
        mov %eax, %cr3
        mov $0xc0000080, %ecx       /* EFER: long mode */
        rdmsr
        or $0x100, %eax
        wrmsr
        mov $0x80000033, %eax       /* paging, protection and the FPU */
        mov %eax, %cr0
        ljmpl $8, $ROM + wide - start

        .code64
wide:   mov $STACK, %esp
        xor %ecx, %ecx
        xor %edx, %edx
        mov $0x600e7, %eax          /* x87, SSE, AVX, AVX-512 and AMX */
        xsetbv
        xor %ebx, %ebx
task:   mov PLAN + 8, %rdi
        mov %rbx, %rsi
        xor %edx, %edx
        call *PLAN
        inc %rbx
        cmp PLAN + 16, %rbx
        jb task

        mov $SERIAL + 3, %dx        /* eight bits, at the highest rate */
        mov $0x83, %al
        out %al, %dx
        mov $SERIAL, %dx
        mov $1, %al
        out %al, %dx
        mov $SERIAL + 3, %dx
        mov $3, %al
        out %al, %dx
        mov PLAN + 24, %rsi
        mov PLAN + 32, %rcx
send:   mov $SERIAL, %dx
        outsb
        mov $SERIAL + 5, %dx
wait:   in %dx, %al
        test $0x40, %al
        jz wait
        loop send
        ud2

        .balign 8
segments:
        .quad 0, 0x00af9b000000ffff
table:  .word 15
        .long ROM + segments - start

        .org 0xfff0
        .code16
        ljmp $ROM >> 4, $0
        .org 0x10000
