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
	"sigs.k8s.io/controller-runtime/pkg/client"
	"sigs.k8s.io/controller-runtime/pkg/envtest"
	"sigs.k8s.io/controller-runtime/pkg/log"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

// Stage is what an example runs on.
type Stage struct {
	*testenv.Plane
	Admin client.Client
	out   io.Writer
}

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
	if err := tell(t.Context(), &out, story, configure); err != nil || strings.TrimSpace(out.String()) != strings.TrimSpace(want) {
		t.Fatalf("error %v, and the output\n%s\nwant%s", err, &out, want)
	}
}

func tell(ctx context.Context, out io.Writer, story Story, configure []func(*envtest.Environment)) error {
	log.SetLogger(logr.Discard())
	plane, err := testenv.Start(ctx, configure...)
	if err != nil {
		return err
	}
	defer plane.Stop()
	admin, err := client.New(plane.Config(), client.Options{})
	if err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, 2*time.Minute)
	defer cancel()
	return story(ctx, Stage{Plane: plane, Admin: admin, out: out})
}

// Until waits for done to report true or fail.
func Until(ctx context.Context, done func() (bool, error)) error {
	return wait.PollUntilContextCancel(ctx, 20*time.Millisecond, true, func(context.Context) (bool, error) { return done() })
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
