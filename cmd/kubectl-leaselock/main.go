// Command kubectl-leaselock shows and mends leaselock's Leases, and runs a command under one. On PATH, kubectl
// runs it as "kubectl leaselock". It uses the library's public API alone.
package main

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"net"
	"os"
	"slices"
	"strings"

	"github.com/go-logr/logr"
	"github.com/spf13/pflag"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	coordinationv1client "k8s.io/client-go/kubernetes/typed/coordination/v1"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // As kubectl has.
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"k8s.io/klog/v2"

	"github.com/leaselock/leaselock"
)

// The exit codes, besides those of the command that run runs.
const (
	exitError     = 1
	exitUsage     = 2
	exitLost      = 123
	exitTimeout   = 124
	exitRunError  = 125 // so that run's own errors do not look like its command's
	exitCannotRun = 126
	exitNotFound  = 127
	exitSignal    = 128 // plus the signal's number
)

// exit is an error with its exit code. If it wraps no error, nothing is printed.
type exit struct {
	code int
	error
}

func (e exit) Error() string { return fmt.Sprint(e.error) }

func usageError(format string, args ...any) error {
	return exit{exitUsage, fmt.Errorf(format, args...)}
}

// A command declares its flags, and returns the function that runs it.
type command struct {
	name, arguments, summary string
	setUp                    func(*pflag.FlagSet) func(context.Context, *invocation) error
}

var commands = []command{
	{"list", "[-A] [-l SELECTOR]", "List the Leases that leaselock has created", list},
	{"describe", "NAME", "Show a Lease's holders, and who waits for it", describe},
	{"release", "NAME [--holder HOLDER] [--yes]", "End a hold by force", release},
	{"prune", "--idle DURATION [-l SELECTOR]", "Delete the Leases that have been free or expired for that long", prune},
	{"run", "[--ttl D] [--timeout D] [--limit N | --read] [--reason R] NAME -- COMMAND...", "Run a command while holding a lock", run},
}

// An invocation is the flags that all commands have, and the cluster that they lead to.
type invocation struct {
	flags                                  *pflag.FlagSet
	kubeconfig, context, namespace, output string

	config *rest.Config
	locks  *leaselock.Client
}

func main() {
	klog.SetLogger(logr.Discard()) // Each failure is reported once, as a line of our own.
	err := execute(context.Background(), os.Args[1:])
	if err == nil {
		return
	}
	failure := exit{exitError, err}
	if errors.As(err, &failure); failure.error != nil {
		say("%s", strings.TrimPrefix(failure.Error(), "leaselock: "))
	}
	os.Exit(failure.code)
}

// say writes one line to the standard error.
func say(format string, args ...any) {
	fmt.Fprintln(os.Stderr, "kubectl leaselock:", printable(fmt.Sprintf(format, args...)))
}

func (in *invocation) newFlags() *pflag.FlagSet {
	flags := pflag.NewFlagSet("kubectl leaselock", pflag.ContinueOnError)
	flags.SetOutput(io.Discard)
	flags.StringVar(&in.kubeconfig, "kubeconfig", in.kubeconfig, "the kubeconfig `file` (default $KUBECONFIG, ~/.kube/config, or the pod's own)")
	flags.StringVar(&in.context, "context", in.context, "the kubeconfig's context (default the current one)")
	flags.StringVarP(&in.namespace, "namespace", "n", in.namespace, "the namespace (default the context's)")
	flags.StringVarP(&in.output, "output", "o", in.output, "json, in place of text")
	return flags
}

func execute(ctx context.Context, args []string) error {
	in := &invocation{}
	before := in.newFlags() // The common flags may also stand before the command.
	before.SetInterspersed(false)
	err := before.Parse(args)
	if errors.Is(err, pflag.ErrHelp) || err == nil && (before.NArg() == 0 || before.Arg(0) == "help") {
		printHelp(commands, before)
		return nil
	}
	if err != nil {
		return usageError("%w: see --help", err)
	}
	i := slices.IndexFunc(commands, func(c command) bool { return c.name == before.Arg(0) })
	if i < 0 {
		return usageError("there is no command %q: see --help", before.Arg(0))
	}
	in.flags = in.newFlags()
	do := commands[i].setUp(in.flags)
	switch err = in.flags.Parse(before.Args()[1:]); {
	case errors.Is(err, pflag.ErrHelp):
		printHelp(commands[i:i+1], in.flags)
		return nil
	case err != nil:
		return usageError("%w: see %s --help", err, commands[i].name)
	case in.output != "" && in.output != "json":
		return usageError("there is no output format %q: use -o json", in.output)
	}
	if err = do(ctx, in); errors.Is(err, leaselock.ErrInvalid) {
		return exit{exitUsage, err}
	}
	return in.explain(err)
}

// explain names the cluster, if err says that it did not answer.
func (in *invocation) explain(err error) error {
	if netErr := net.Error(nil); errors.As(err, &netErr) && in.config != nil {
		return fmt.Errorf("cannot reach the cluster at %s: %w", in.config.Host, netErr)
	}
	return err
}

func printHelp(shown []command, flags *pflag.FlagSet) {
	for _, c := range shown {
		fmt.Printf("kubectl leaselock %s %s\n    %s.\n", c.name, c.arguments, c.summary)
	}
	fmt.Printf("\nFlags:\n%s", flags.FlagUsages())
}

// connect finds the cluster and the namespace as kubectl does. It makes no request.
func (in *invocation) connect() (err error) {
	rules := clientcmd.NewDefaultClientConfigLoadingRules()
	rules.ExplicitPath = in.kubeconfig
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(rules, &clientcmd.ConfigOverrides{CurrentContext: in.context})
	if in.config, err = loader.ClientConfig(); clientcmd.IsEmptyConfig(err) {
		return errors.New("no cluster is configured: set KUBECONFIG, or pass --kubeconfig")
	} else if err != nil {
		return err
	}
	namespace, _, err := loader.Namespace()
	if err != nil {
		return err
	}
	in.namespace, in.config.WarningHandler = cmp.Or(in.namespace, namespace), rest.NoWarnings{}
	in.locks, err = leaselock.NewForConfig(in.config, leaselock.WithLogger(logr.Discard()))
	return err
}

// inspect connects, and reads the Lease that the one argument names. It must exist.
func (in *invocation) inspect(ctx context.Context) (leaselock.Status, error) {
	if in.flags.NArg() != 1 {
		return leaselock.Status{}, usageError("name one Lease: see --help")
	}
	if err := in.connect(); err != nil {
		return leaselock.Status{}, err
	}
	key := types.NamespacedName{Namespace: in.namespace, Name: in.flags.Arg(0)}
	seen, err := in.locks.Inspect(ctx, key)
	if err != nil || seen.Holder != "" {
		return seen, err
	}
	// To Inspect, an absent Lease is a free one. Here it is more likely a slip of the finger.
	leases, err := coordinationv1client.NewForConfig(in.config)
	if err == nil {
		_, err = leases.Leases(key.Namespace).Get(ctx, key.Name, metav1.GetOptions{})
	}
	if apierrors.IsNotFound(err) {
		err = fmt.Errorf("there is no Lease %q in the namespace %q", key.Name, key.Namespace)
	}
	return seen, err
}

func (in *invocation) noArguments() error {
	if in.flags.NArg() > 0 {
		return usageError("unexpected argument %q: see --help", in.flags.Arg(0))
	}
	return nil
}
