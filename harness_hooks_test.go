package leaselock_test

import (
	"context"
	"errors"
	"net/http"
	"syscall"
	"time"

	"github.com/go-logr/logr"
	coordinationv1 "k8s.io/api/coordination/v1"
	apierrors "k8s.io/apimachinery/pkg/api/errors"

	"github.com/leaselock/leaselock/internal/testing/testenv"
)

func unreachable(testenv.Call) (*http.Response, error) { return nil, syscall.ECONNREFUSED }

func loseReply(c testenv.Call) (*http.Response, error) {
	c.Land()
	return nil, syscall.ECONNRESET
}

// hang blocks each request until the test ends, whatever its context says.
func (e *env) hang(testenv.Call) (*http.Response, error) {
	<-e.Context().Done()
	return nil, syscall.ECONNRESET
}

func withLogger(ctx context.Context, b *logBook) context.Context {
	return logr.NewContext(ctx, b.logger())
}

// during has hook in the way of the peer's requests for d from now.
func (p *peer) during(d time.Duration, hook testenv.Hook) {
	end := time.Now().Add(d)
	p.tap.Set(func(c testenv.Call) (*http.Response, error) {
		if time.Now().Before(end) {
			return hook(c)
		}
		return c.Send()
	})
}

// forVerb has hook in the way of one verb alone.
func forVerb(verb string, hook testenv.Hook) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		if c.Verb == verb {
			return hook(c)
		}
		return c.Send()
	}
}

// away has each request and each reply take this long.
func away(oneWay time.Duration) testenv.Hook {
	return func(c testenv.Call) (*http.Response, error) {
		time.Sleep(oneWay)
		defer time.Sleep(oneWay)
		return c.Send()
	}
}

func forbid(c testenv.Call) (*http.Response, error) {
	return c.Fail(apierrors.NewForbidden(coordinationv1.Resource("leases"), "",
		errors.New(`User "u" cannot `+c.Verb+` resource "leases"`)))
}
