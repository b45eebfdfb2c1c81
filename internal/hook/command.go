package hook

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"os/exec"
	"runtime"
	"strings"
	"syscall"
	"time"

	"github.com/xdplb/xdplb/control/config"
	"github.com/xdplb/xdplb/control/printable"
)

const (
	// searchPath is systemd's, and replaces the image's.
	searchPath = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
	// outputPatience is how long a process that the command left behind may keep its output open.
	outputPatience = 100 * time.Millisecond
)

func (h Host) run(ctx context.Context, hook config.Notify, notice Notice) error {
	program := hook.Command[0]
	var output tail
	cmd := exec.CommandContext(ctx, program, hook.Command[1:]...)
	cmd.Dir, cmd.Env = "/", h.environment(notice)
	cmd.Stdout, cmd.Stderr = &output, &output
	// A call must not outlast its time or its agent, or it could overtake the next. So its children are killed too.
	cmd.SysProcAttr = &syscall.SysProcAttr{Chroot: h.Root, Setpgid: true, Pdeathsig: syscall.SIGKILL}
	cmd.Cancel = func() error { return syscall.Kill(-cmd.Process.Pid, syscall.SIGKILL) }
	cmd.WaitDelay = outputPatience

	h.prefetch(program)
	runtime.LockOSThread() // The parent-death signal comes when the thread that forked ends.
	defer runtime.UnlockOSThread()

	switch err := cmd.Run(); {
	case err == nil, errors.Is(err, exec.ErrWaitDelay):
		return nil
	case cmd.Process != nil:
		return errors.New(strings.TrimSuffix(fmt.Sprintf("%s ended with %v: %s", program, err, output.lastLine()), ": "))
	case errors.Is(err, fs.ErrNotExist) && h.Root == "":
		return fmt.Errorf("%s or its interpreter is missing; if it is on the host and the agent in a pod, run `xdplb install` again", program)
	case errors.Is(err, fs.ErrNotExist):
		return fmt.Errorf("%s or its interpreter is missing on the host", program)
	case errors.Is(err, syscall.ENOEXEC):
		return fmt.Errorf("%s is not a program; start a script with a line such as #!/bin/sh", program)
	default:
		return err
	}
}

// prefetch waits for a slow disk where other goroutines can run meanwhile. Between a fork and its exec none can,
// since the agent has one processor, and its loop would stand still.
func (h Host) prefetch(program string) {
	if file, err := h.open(program); err == nil {
		_, _ = file.Read(make([]byte, 1)) // If this fails, so does the command.
		file.Close()
	}
}

func (h Host) environment(notice Notice) []string {
	node, _ := notice.Node.MarshalText() // empty for the zero address, and never an error
	environment := append(os.Environ(),
		"XDPLB_VIP="+notice.VIP.String(),
		"XDPLB_STATE="+string(notice.State),
		"XDPLB_NODE="+string(node),
		"XDPLB_HOSTNAME="+notice.Hostname,
	)
	if h.Root != "" {
		environment = append(environment, "PATH="+searchPath)
	}
	return environment
}

// A tail keeps the end of what is written to it.
type tail []byte

func (t *tail) Write(data []byte) (int, error) {
	const size = 1024
	*t = append(*t, data[max(0, len(data)-size):]...)
	*t = (*t)[max(0, len(*t)-size):]
	return len(data), nil
}

func (t *tail) lastLine() string {
	text := strings.TrimSpace(string(*t))
	return printable.Line(text[strings.LastIndexByte(text, '\n')+1:], maxShownOutput)
}
