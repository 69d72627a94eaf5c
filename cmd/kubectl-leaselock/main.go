// Command kubectl-leaselock shows and mends leaselock's Leases, and runs a command under one. On PATH, kubectl
// runs it as "kubectl leaselock".
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"os"
	"path/filepath"
	"runtime/debug"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	"k8s.io/apimachinery/pkg/util/validation"
	"k8s.io/klog/v2"

	"github.com/leaselock/leaselock"
)

// The exit codes, besides those of the command that run runs.
const (
	exitError     = 1
	exitUsage     = 2
	exitLost      = 123
	exitBusy      = 124
	exitRunError  = 125 // so that run's own errors do not look like its command's
	exitCannotRun = 126
	exitNotFound  = 127
	exitSignal    = 128 // plus the signal's number
)

// completer is the name under which kubectl runs a program to complete this plugin's arguments.
const completer = "kubectl_complete-leaselock"

// exit is an error with its exit code. If it wraps no error, nothing is printed.
type exit struct {
	code int
	error
}

func (e exit) Error() string { return fmt.Sprint(e.error) }

func usageError(format string, args ...any) error {
	return exit{exitUsage, fmt.Errorf(format, args...)}
}

func main() {
	klog.SetLogger(logr.Discard()) // Each failure is reported once, as a line of our own.
	in := newInvocation()
	root := in.commands()
	if strings.HasPrefix(filepath.Base(os.Args[0]), completer) {
		root.SetArgs(append([]string{cobra.ShellCompRequestCmd}, os.Args[1:]...))
	}
	err := root.ExecuteContext(context.Background())
	if err == nil {
		return
	}
	failure := in.explain(err, exitError)
	if failure.error != nil {
		say("%s", strings.TrimPrefix(failure.Error(), "leaselock: "))
	}
	os.Exit(failure.code)
}

func (in *invocation) commands() *cobra.Command {
	root := &cobra.Command{
		Use:           "kubectl-leaselock",
		Short:         "Show, take and mend locks on Kubernetes Leases",
		Annotations:   map[string]string{cobra.CommandDisplayNameAnnotation: "kubectl leaselock"},
		SilenceErrors: true,
		SilenceUsage:  true,
		Args:          cobra.ArbitraryArgs,
		RunE: func(cmd *cobra.Command, args []string) error {
			if len(args) > 0 {
				return usageError("there is no command %q: see --help", args[0])
			}
			return cmd.Help()
		},
		PersistentPreRunE: func(*cobra.Command, []string) error { return in.output.check() },
	}
	root.SetFlagErrorFunc(func(_ *cobra.Command, err error) error { return usageError("%w: see --help", err) })
	in.bindFlags(root)
	root.AddCommand(in.list(), in.describe(), in.run(), in.claim(), in.unclaim(), in.release(), in.prune(),
		in.version())
	for _, cmd := range root.Commands() {
		root.Example += "  " + root.DisplayName() + " " + cmd.Use + "\n"
	}
	root.Example = strings.TrimSuffix(root.Example, "\n")
	return root
}

// say writes one line to the standard error.
func say(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "kubectl leaselock:", printable(fmt.Sprintf(format, args...)))
}

// inFlags rewords the library's advice for someone who has flags, and no Go options.
var inFlags = strings.NewReplacer(
	"WithTTL", "--ttl", "WithReason", "--reason", "WithLimit", "--limit", "WithData", "--data",
	"WithMaxClockSkew", "--max-clock-skew", "WithAcquireTimeout", "--timeout", "WithNamespace", "--namespace",
	"use WithIdentity", "give it one", ", or leave the option out", "",
)

// explain words err for the terminal, and gives it an exit code. That is otherwise unless err calls for another.
func (in *invocation) explain(err error, otherwise int) exit {
	var (
		failure exit
		netErr  net.Error
	)
	switch {
	case errors.As(err, &failure):
		return failure
	case errors.Is(err, leaselock.ErrInvalid):
		return exit{exitUsage, errors.New(inFlags.Replace(err.Error()))}
	case errors.Is(err, leaselock.ErrHeld):
		return exit{exitBusy, err}
	case errors.As(err, &netErr) && in.config != nil:
		return exit{otherwise, fmt.Errorf("cannot reach the cluster at %s: %w", in.config.Host, netErr)}
	}
	return exit{otherwise, err}
}

func noArguments(_ *cobra.Command, args []string) error {
	if len(args) > 0 {
		return usageError("unexpected argument %q: see --help", args[0])
	}
	return nil
}

func oneLease(_ *cobra.Command, args []string) error {
	if len(args) != 1 {
		return usageError("name one Lease: see --help")
	}
	return checkName(args[0])
}

func checkName(name string) error {
	if len(validation.IsDNS1123Subdomain(name)) == 0 {
		return nil
	}
	return usageError(`%q cannot name a Lease: use up to 253 lower-case letters, digits, "-" and ".", `+
		`with a letter or digit at each end, as in "jobs-backup"`, name)
}

func (in *invocation) version() *cobra.Command {
	return &cobra.Command{
		Use: "version", Short: "Print the plugin's version", Args: noArguments,
		RunE: func(*cobra.Command, []string) error {
			v := version{Version: "unknown"}
			if info, ok := debug.ReadBuildInfo(); ok {
				v.Version = cmp.Or(info.Main.Version, v.Version)
			}
			if in.output.structured() {
				return printStructured(in.output, v)
			}
			return printLine("kubectl leaselock %s", v.Version)
		},
	}
}
