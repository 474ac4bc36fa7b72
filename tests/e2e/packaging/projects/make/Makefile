prefix = /usr/local

# With a path of its own, the linker ignores LD_RUN_PATH.
four: main.c libfour.so
	$(CC) -o $@ main.c -L. -lfour -Wl,-rpath,/opt

libfour.so: four.c
	$(CC) -shared -fPIC -o $@ four.c `pkg-config --cflags --libs three`

test: four
	LD_LIBRARY_PATH=. ./four

install:
	install -Dt $(prefix)/bin four
	install -Dt $(prefix)/lib64 libfour.so
