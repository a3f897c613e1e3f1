"""Prints the result of each system call that writes to a path. The output must be the same in the sandbox."""

import ctypes, errno, os, pty, stat, threading

os.mkdir("calls")
os.chdir("calls")
os.umask(0o027)
libc = ctypes.CDLL(None, use_errno=True)
WRITE, CREATE, EXCLUSIVE = os.O_WRONLY, os.O_WRONLY | os.O_CREAT, os.O_WRONLY | os.O_CREAT | os.O_EXCL
AT_FDCWD, NOREPLACE, EXCHANGE, PR_SET_DUMPABLE = -100, 1, 2, 4


def open_file(path, flags, **options):
    fd = os.open(path, flags, 0o666, **options)
    result = oct(os.fstat(fd).st_mode), os.get_inheritable(fd)
    os.close(fd)
    return result


def rename_with_flags(source, target, flags):
    if libc.renameat2(AT_FDCWD, source, AT_FDCWD, target, flags) != 0:
        raise OSError(ctypes.get_errno(), "renameat2")


def link_temporary_file():
    fd = os.open(".", os.O_TMPFILE | os.O_RDWR, 0o666)
    os.link(f"/proc/self/fd/{fd}", "temporary", src_dir_fd=directory, follow_symlinks=True)


def write_to_fifo():
    writer = threading.Thread(target=lambda: os.write(os.open("fifo", WRITE), b"text"))
    writer.start()
    os.mkdir("while-blocked")
    return os.read(os.open("fifo", os.O_RDONLY), 4)


def write_to_terminal():
    pid, master = pty.fork()
    if pid == 0:
        os.write(os.open("/dev/tty", WRITE), b"text")
        os.read(0, 1)
    return os.read(master, 4), os.kill(pid, 9)


os.makedirs("dir/sub")
directory = os.open("dir", os.O_RDONLY)
for call in """
open_file("file", EXCLUSIVE); open_file("file", EXCLUSIVE); open_file("missing", WRITE); open_file("missing/file", CREATE)
open_file("file/x", CREATE); open_file("new/", CREATE); open_file("dir", WRITE); open_file("", CREATE); open_file("/", CREATE); open_file("x" * 300, CREATE)
open_file("relative", CREATE, dir_fd=directory); open_file("x", CREATE, dir_fd=999); open_file("/dev/null", CREATE | os.O_TRUNC)
os.symlink("dir/target", "dangling"); open_file("dangling", EXCLUSIVE); open_file("dangling", CREATE | os.O_NOFOLLOW); open_file("dangling", CREATE)
os.symlink("loop", "loop"); open_file("loop", CREATE); open_file("loop/x", CREATE); os.symlink("x", "file")
os.symlink("dir/sub", "link"); open_file("link/../sibling", CREATE); open_file(f"/dev/fd/{directory}/by-descriptor", CREATE); open_file("/proc/self/cwd/by-cwd", CREATE)
open_file(f"/dev/fd/{os.pipe()[1]}", WRITE); open_file(f"/proc/self/fd/{os.open('file', os.O_RDONLY)}", CREATE)
os.mkdir("dir"); os.mkdir("made/"); os.mkdir("dangling"); os.mkdir("dir/."); os.rmdir("dir"); os.rmdir("link"); os.rmdir("link/"); os.rmdir("file"); os.unlink("dir"); os.unlink("file/")
os.link("file", "alias"); os.link("file", "alias"); os.link("dir", "x"); os.link("missing", "x"); link_temporary_file(); os.truncate("alias", 3); os.truncate("dir", 0)
os.rename("file", "alias"); os.rename("file", "dir"); os.rename("dir", "file"); os.rename("dir", "dir/sub/x"); os.rename("missing", "x"); os.rename("made/", "moved/")
rename_with_flags(b"file", b"temporary", NOREPLACE); rename_with_flags(b"moved", b"dir/sub", EXCHANGE)
os.chmod("file", 0o400); open_file("file", WRITE); os.chmod("moved", 0o500); os.mkdir("moved/x"); os.mknod("device", stat.S_IFCHR, os.makedev(1, 5))
os.mkfifo("fifo"); open_file("fifo", WRITE | os.O_NONBLOCK); write_to_fifo(); write_to_terminal()
libc.prctl(PR_SET_DUMPABLE, 0); open_file("not-dumpable", CREATE, dir_fd=directory); open_file("not-dumpable", CREATE)
""".strip().replace("\n", "; ").split("; "):
    try:
        print(call, eval(call), flush=True)
    except OSError as error:
        print(call, errno.errorcode[error.errno], flush=True)
for parent, directories, files in sorted(os.walk(".")):
    for name in sorted(directories + files):
        info = os.lstat(f"{parent}/{name}")
        print(parent, name, oct(info.st_mode), stat.S_ISREG(info.st_mode) and (info.st_size, info.st_nlink))
