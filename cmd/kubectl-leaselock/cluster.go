package main

import (
	"context"
	"errors"
	"fmt"
	"net/http"
	"strings"
	"time"

	"github.com/go-logr/logr"
	"github.com/spf13/cobra"
	apierrors "k8s.io/apimachinery/pkg/api/errors"
	metav1 "k8s.io/apimachinery/pkg/apis/meta/v1"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/kubernetes"
	_ "k8s.io/client-go/plugin/pkg/client/auth" // As kubectl has.
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/leaselock/leaselock"
)

// An invocation is the flags that all commands have, and the cluster that they lead to.
type invocation struct {
	rules     *clientcmd.ClientConfigLoadingRules
	overrides clientcmd.ConfigOverrides
	output    format
	skew      time.Duration

	// connect sets these.
	config    *rest.Config
	namespace string
	clientset kubernetes.Interface
	locks     *leaselock.Client
}

func newInvocation() *invocation {
	return &invocation{rules: clientcmd.NewDefaultClientConfigLoadingRules()}
}

func (in *invocation) bindFlags(root *cobra.Command) {
	flags, names := root.PersistentFlags(), clientcmd.RecommendedConfigOverrideFlags("")
	names.ClusterOverrideFlags.APIServer.ShortName = "s"
	clientcmd.BindOverrideFlags(&in.overrides, flags, names)
	flags.StringVar(&in.rules.ExplicitPath, clientcmd.RecommendedConfigPathFlag, "",
		"the kubeconfig `file` (default $KUBECONFIG, ~/.kube/config, or the pod's own)")
	flags.StringVarP((*string)(&in.output), "output", "o", "", "json, yaml or name, in place of text")
	flags.DurationVar(&in.skew, "max-clock-skew", 30*time.Second,
		"how far clocks may disagree; a hold that is this much past its TTL is taken at first sight")
	// This fails only for a flag that does not exist.
	_ = root.RegisterFlagCompletionFunc("output", cobra.FixedCompletions(formats, cobra.ShellCompDirectiveNoFileComp))
}

// connect finds the cluster and the namespace as kubectl does, and logs in if that takes a program.
func (in *invocation) connect(ctx context.Context, opts ...leaselock.Option) (err error) {
	loader := clientcmd.NewNonInteractiveDeferredLoadingClientConfig(in.rules, &in.overrides)
	in.config, err = loader.ClientConfig()
	if clientcmd.IsEmptyConfig(err) {
		return errors.New("no cluster is configured: set KUBECONFIG, or pass --kubeconfig")
	}
	if err != nil {
		return err
	}
	if in.namespace, _, err = loader.Namespace(); err != nil {
		return err
	}
	in.config.WarningHandler, in.config.QPS = rest.NoWarnings{}, -1
	if in.clientset, err = kubernetes.NewForConfig(in.config); err != nil {
		return err
	}
	if in.locks, err = leaselock.NewForConfig(withRequestTimeout(in.config), in.options(opts...)...); err != nil {
		return err
	}
	if in.config.ExecProvider == nil && in.config.Timeout == 0 {
		return nil
	}
	return in.greet(ctx)
}

func (in *invocation) options(more ...leaselock.Option) []leaselock.Option {
	return append(more, leaselock.WithLogger(logr.Discard()), leaselock.WithMaxClockSkew(in.skew))
}

// greet makes a first request under kubectl's time limit, not the library's. A login runs inside that request,
// may wait for a person, and does not heed ctx.
func (in *invocation) greet(ctx context.Context) error {
	answer := make(chan error, 1)
	go func() { answer <- in.clientset.CoreV1().RESTClient().Get().AbsPath("/version").Do(ctx).Error() }()
	select {
	case <-ctx.Done():
		return context.Cause(ctx)
	case err := <-answer:
		if status := apierrors.APIStatus(nil); errors.As(err, &status) {
			return nil // The server has answered, and may well allow what matters.
		}
		return err
	}
}

// withRequestTimeout applies --request-timeout to the library's requests, since that ignores a config's.
func withRequestTimeout(cfg *rest.Config) *rest.Config {
	cfg = rest.CopyConfig(cfg)
	cfg.Wrap(func(next http.RoundTripper) http.RoundTripper { return timeLimit{next, cfg.Timeout} })
	return cfg
}

type timeLimit struct {
	next  http.RoundTripper
	limit time.Duration
}

func (t timeLimit) RoundTrip(req *http.Request) (*http.Response, error) {
	if t.limit == 0 || req.URL.Query().Has("watch") {
		return t.next.RoundTrip(req)
	}
	return (&http.Client{Transport: t.next, Timeout: t.limit}).Do(req)
}

func (in *invocation) key(name string) types.NamespacedName {
	return types.NamespacedName{Namespace: in.namespace, Name: name}
}

// inspect reads a Lease, which must exist.
func (in *invocation) inspect(ctx context.Context, name string) (leaselock.Status, error) {
	seen, err := in.locks.Inspect(ctx, in.key(name))
	if err != nil || seen.Holder != "" {
		return seen, err
	}
	// To Inspect, an absent Lease is a free one. Here it is more likely a slip of the finger.
	_, err = in.clientset.CoordinationV1().Leases(in.namespace).Get(ctx, name, metav1.GetOptions{})
	if apierrors.IsNotFound(err) {
		err = fmt.Errorf("there is no Lease %q in the namespace %q", name, in.namespace)
	}
	return seen, err
}

// completeLease offers the names of the namespace's Leases, for a command's first argument.
func (in *invocation) completeLease(
	cmd *cobra.Command, args []string, start string,
) ([]string, cobra.ShellCompDirective) {
	if len(args) > 0 || in.connect(cmd.Context()) != nil {
		return nil, cobra.ShellCompDirectiveDefault
	}
	var names []string
	for s, err := range in.locks.List(cmd.Context(), in.namespace, nil) {
		if err == nil && strings.HasPrefix(s.Key.Name, start) {
			names = append(names, s.Key.Name)
		}
	}
	return names, cobra.ShellCompDirectiveNoFileComp
}
