// Package demo is what the examples share: a control plane to run on, and ways to wait for it.
package demo

import (
	"context"
	"fmt"
	"io"
	"os"
	"os/signal"
	"strings"
	"syscall"
	"testing"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/util/wait"
	"k8s.io/client-go/rest"
	"k8s.io/client-go/tools/clientcmd"
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// Stage is what an example runs on.
type Stage struct {
	Kubeconfig string // the path of an administrator's
	Admin      client.Client
	// Env is the control plane, unless that is shared with other examples.
	Env *envtest.Environment

	config *rest.Config
	out    io.Writer
}

// SharedPlane is the environment variable by which the examples' test lends them all one control plane. It has
// the path of that plane's kubeconfig.
const SharedPlane = "LEASELOCK_DEMO_PLANE"

// Config returns an administrator's config, which the caller may change.
func (s Stage) Config() *rest.Config { return rest.CopyConfig(s.config) }

// Say prints one line of the example's story.
func (s Stage) Say(words ...string) { fmt.Fprintln(s.out, strings.Join(words, " ")) }

// A Story is an example's script.
type Story func(ctx context.Context, s Stage) error

// Main tells story on a control plane of its own, and exits if it fails.
func Main(story Story, configure ...func(*envtest.Environment)) {
	ctx, stop := signal.NotifyContext(context.Background(), os.Interrupt, syscall.SIGTERM)
	err := tell(ctx, os.Stdout, story, configure)
	stop()
	if err != nil {
		fmt.Fprintln(os.Stderr, err)
		os.Exit(1)
	}
}

// Test tells story as Main does, and checks what it prints.
func Test(t *testing.T, want string, story Story, configure ...func(*envtest.Environment)) {
	t.Helper()
	testenv.NeedServer(t)
	var out strings.Builder
	if err := tell(t.Context(), &out, story, configure); err != nil ||
		strings.TrimSpace(out.String()) != strings.TrimSpace(want) {
		t.Fatalf("error %v, and the output\n%s\nwant%s", err, &out, want)
	}
}

func tell(ctx context.Context, out io.Writer, story Story, configure []func(*envtest.Environment)) (err error) {
	log.SetLogger(logr.Discard())
	s := Stage{Kubeconfig: os.Getenv(SharedPlane), out: out}
	if s.Kubeconfig == "" {
		plane, err := testenv.Start(ctx, configure...)
		if err != nil {
			return err
		}
		defer plane.Stop()
		s.Env = plane.Env
		if s.Kubeconfig, err = plane.Kubeconfig(); err != nil {
			return err
		}
	}
	if s.config, err = clientcmd.BuildConfigFromFlags("", s.Kubeconfig); err != nil {
		return err
	}
	s.config.QPS = -1
	if s.Admin, err = client.New(s.Config(), client.Options{}); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	return story(ctx, s)
}

// Until waits for done to report true or fail.
func Until(ctx context.Context, done func() (bool, error)) error {
	return wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, func(context.Context) (bool, error) {
		return done()
	})
}

// Serve runs a manager or a server in the background. stop ends it, and returns its error.
func Serve(ctx context.Context, start func(context.Context) error) (stop func() error) {
	ctx, cancel := context.WithCancel(ctx)
	ended := make(chan error, 1)
	go func() { ended <- start(ctx) }()
	return func() error {
		cancel()
		return <-ended
	}
}

// Outcome returns err's text, or "ok".
func Outcome(err error) string {
	if err != nil {
		return err.Error()
	}
	return "ok"
}
