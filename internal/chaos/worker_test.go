//go:build unix

package chaos_test

import (
	"bufio"
	"context"
	"encoding/json"
	"errors"
	"os"
	"sync/atomic"
	"time"

	"github.com/go-logr/logr"
	"k8s.io/apimachinery/pkg/types"
	"k8s.io/client-go/tools/clientcmd"

	"github.com/leaselock/leaselock"
)

const (
	workerEnv = "LEASELOCK_CHAOS_WORKER"
	ttl       = 3 * time.Second
)

// orders is what a worker is started with.
type orders struct{ Kubeconfig, Server, Counter string }

type eventKind string

const (
	began     eventKind = "began"
	lingering eventKind = "lingering"
	acked     eventKind = "acked"
	reentered eventKind = "re-entered" // At is when the call began
	ended     eventKind = "ended"
	lost      eventKind = "lost"
)

// event is a line of a worker's output. All processes share the machine's clock.
type event struct {
	Kind eventKind
	At   time.Time
	access
}

func emit(kind eventKind, at time.Time, a access) {
	_ = json.NewEncoder(os.Stdout).Encode(event{kind, at, a})
}

// work increments the counter under the lock until its input closes. Each line of input has it linger in its
// next hold, between its read and its write, so that a fault can be aimed there.
func work(text string) error {
	var o orders
	if err := json.Unmarshal([]byte(text), &o); err != nil {
		return err
	}
	cfg, err := clientcmd.BuildConfigFromFlags("https://"+o.Server, o.Kubeconfig)
	if err != nil {
		return err
	}
	c, err := leaselock.NewForConfig(cfg, leaselock.WithTTL(ttl), leaselock.WithLogger(logr.Discard()))
	if err != nil {
		return err
	}
	l, err := c.NewLock(types.NamespacedName{Namespace: "default", Name: "counter"})
	if err != nil {
		return err
	}
	var linger atomic.Bool
	for range 2 {
		go func() {
			for ; ; time.Sleep(10 * time.Millisecond) {
				_ = leaselock.Do(context.Background(), l, func(ctx context.Context) error {
					return increment(ctx, l, o.Counter, linger.Swap(false))
				})
			}
		}()
	}
	for input := bufio.NewScanner(os.Stdin); input.Scan(); {
		linger.Store(true)
	}
	return nil
}

func increment(ctx context.Context, l *leaselock.Lock, counter string, linger bool) (err error) {
	var a access
	a.Token, _ = leaselock.Token(ctx)
	emit(began, time.Now(), a)
	stop := context.AfterFunc(ctx, func() { emit(lost, time.Now(), access{Token: a.Token}) })
	defer func() {
		if stop() {
			emit(ended, time.Now(), a)
		}
	}()

	value, err := a.send(counter)
	if err != nil {
		return err
	}
	if time.Sleep(5 * time.Millisecond); linger {
		emit(lingering, time.Now(), a)
		time.Sleep(ttl + 2*time.Second)
	}
	asked := time.Now()
	reentryErr := leaselock.Do(ctx, l, func(context.Context) error {
		emit(reentered, asked, a)
		return nil
	})
	// It writes even if it has been told of a loss, to put the tokens to the test.
	write := access{Token: a.Token, Value: value + 1}
	if _, err = write.send(counter); err == nil {
		emit(acked, time.Now(), write)
	}
	return errors.Join(reentryErr, err)
}
