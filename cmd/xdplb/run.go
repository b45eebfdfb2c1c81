package main

import (
	"errors"
	"fmt"
	"io"
	"os"
	"os/signal"
	"path/filepath"
	"runtime"
	"runtime/debug"
	"syscall"
	"time"

	"github.com/spf13/cobra"
	"go.uber.org/zap"
	"go.uber.org/zap/zapcore"

	"github.com/xdplb/xdplb/control"
)

func newRunCommand(proc process) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run",
		Short: "Run the agent in the foreground",
		Long: `Run the agent in the foreground.

It reloads its config on SIGHUP or when the file changes. On SIGTERM it hands its VIPs to another
member and exits; the dataplane goes on serving this node's connections until 'xdplb cleanup'.`,
		Example: "  xdplb run --vip 10.0.0.10\n  xdplb run --config /etc/xdplb/config.yaml",
		Args:    noFileArgument,
	}
	source := bindConfig(cmd, proc)
	format := logConsole
	cmd.Flags().Var(&format, "log-format", "write the log as console or json")
	completeWith(cmd, "log-format", logConsole, logJSON)
	verbose := cmd.Flags().BoolP("verbose", "v", false, "log memberlist's messages too")
	pprof := cmd.Flags().Bool("pprof", false, "serve Go's profiles at /debug/pprof/ on the admin socket")

	cmd.RunE = func(cmd *cobra.Command, _ []string) error {
		reload := make(chan os.Signal, 1)
		signal.Notify(reload, syscall.SIGHUP)
		defer signal.Stop(reload)

		tuneRuntime(proc)
		if !*pprof {
			runtime.MemProfileRate = 0 // Linking pprof turns the sampling on.
		}
		log := newLogger(proc.stderr, format, *verbose)
		defer zap.RedirectStdLog(log)() // net/http writes there.
		err := control.Run(cmd.Context(), control.Options{Source: *source, Log: log, Reload: reload, Pprof: *pprof})
		if errors.Is(err, control.ErrRestart) && cmd.Context().Err() == nil {
			return startAgain()
		}
		return err
	}
	return cmd
}

// startAgain replaces this process by the program that is now at its path. An exit would count as a crash, and the
// kubelet would wait longer after each.
func startAgain() error {
	program, err := os.Executable()
	if err != nil {
		return err
	}
	return fmt.Errorf("start %s again: %w", program, syscall.Exec(program, os.Args, os.Environ()))
}

// tuneRuntime suits an agent that wakes up to fifty times a second to do very little. Most of what that costs
// is the runtime's own: waking a second processor, and a monitor thread that naps 20 µs at a time.
func tuneRuntime(proc process) {
	if proc.getenv("GOMAXPROCS") == "" {
		runtime.GOMAXPROCS(1)
	}
	if proc.getenv("GOGC") == "" {
		debug.SetGCPercent(50)
	}

	// Timer slack stretches those naps. Threads that start later inherit it.
	const slackNanoseconds = "1000000"
	threads, _ := os.ReadDir("/proc/self/task")
	for _, thread := range threads {
		_ = os.WriteFile(filepath.Join("/proc", thread.Name(), "timerslack_ns"), []byte(slackNanoseconds), 0)
	}
}

// logFormat is the value of --log-format.
type logFormat string

const (
	logConsole logFormat = "console"
	logJSON    logFormat = "json"
)

func (f *logFormat) String() string { return string(*f) }
func (f *logFormat) Type() string   { return "format" }

func (f *logFormat) Set(text string) error {
	if *f = logFormat(text); *f != logConsole && *f != logJSON {
		return errors.New("use console or json")
	}
	return nil
}

func newLogger(w io.Writer, format logFormat, verbose bool) *zap.Logger {
	// Beyond this many with one message in a period, lines are dropped.
	const repeats, period = 50, 10 * time.Second

	settings := zap.NewProductionEncoderConfig()
	settings.EncodeTime = zapcore.ISO8601TimeEncoder
	encoder := zapcore.NewConsoleEncoder(settings)
	if format == logJSON {
		encoder = zapcore.NewJSONEncoder(settings)
	}
	level := zap.InfoLevel
	if verbose {
		level = zap.DebugLevel
	}
	core := zapcore.NewCore(encoder, zapcore.Lock(zapcore.AddSync(w)), level)
	return zap.New(zapcore.NewSamplerWithOptions(core, period, repeats, 0))
}
